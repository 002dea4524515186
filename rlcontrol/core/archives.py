"""The file format: a NumPy .npz archive of plain arrays, with a JSON header that arranges them."""

import json
import os
import uuid
import zipfile
import zlib
from pathlib import Path
from typing import Any

import jax
import numpy as np

from rlcontrol.core.arrays import is_key, is_traced

VERSION = 1


def write(path: str | os.PathLike, content: Any) -> None:
    """Write nested dicts, lists and tuples of arrays and JSON scalars, whole or not at all."""
    arrays: dict[str, Any] = {}

    def encode(node: Any, name: str) -> Any:
        if isinstance(node, dict):
            return {"dict": [[key, encode(x, f"{name}.{key}")] for key, x in node.items()]}
        if isinstance(node, list | tuple):
            kind = "list" if isinstance(node, list) else "tuple"
            return {kind: [encode(x, f"{name}.{i}") for i, x in enumerate(node)]}
        if not isinstance(node, jax.Array | np.ndarray | np.generic):
            return node
        if is_traced(node):
            raise ValueError("save needs numbers: call it outside jit, vmap and grad.")
        name += f"#{len(arrays)}" * (name in arrays)
        arrays[name] = np.asarray(
            jax.random.key_data(jax.numpy.asarray(node)) if is_key(node) else node
        )
        return {"key" if is_key(node) else "array": name}

    header = json.dumps(
        {"format": "rlcontrol", "version": VERSION, "content": encode(content, "data")}
    )
    # Resolved, so that saving over a link changes the file that it points to.
    target = Path(path).resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(
            f"Cannot save to {path}: the folder {target.parent} does not exist."
        )
    draft = target.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with draft.open("xb") as file:
            if target.exists():
                draft.chmod(target.stat().st_mode)
            np.savez(
                file, allow_pickle=False, header=np.frombuffer(header.encode(), np.uint8), **arrays
            )
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def read(path: str | os.PathLike) -> Any:
    """What `write` was given, with NumPy arrays."""

    def decode(node: Any, arrays: Any) -> Any:
        if not isinstance(node, dict):
            return node
        ((kind, body),) = node.items()
        if kind == "dict":
            return {key: decode(x, arrays) for key, x in body}
        if kind in ("list", "tuple"):
            items = [decode(x, arrays) for x in body]
            return items if kind == "list" else tuple(items)
        return jax.random.wrap_key_data(arrays[body]) if kind == "key" else arrays[body]

    with open(path, "rb") as file:
        try:
            with np.lib.npyio.NpzFile(file, allow_pickle=False) as arrays:
                header = json.loads(arrays["header"].tobytes())
                if header["version"] <= VERSION:
                    return decode(header["content"], arrays)
        except (zipfile.BadZipFile, zlib.error, KeyError, TypeError, ValueError, EOFError) as error:
            raise ValueError(
                f"{path} was not written by rlcontrol.save, or is damaged ({error})."
            ) from error
    raise ValueError(
        f"{path} has format version {header['version']}, and this rlcontrol reads up to "
        f"{VERSION}. Upgrade it."
    )
