"""Saving a training run as it goes, so that a killed one carries on."""

import os
import time
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jaxtyping import PyTree

from rlcontrol.core import archives

# Saving takes at most about a twentieth of the time, and happens at most once a second.
_LEAST_SECONDS, _PATIENCE = 1.0, 20


class Checkpoint:
    """A file for one call. `identity` holds sketches [n, 2]: a number, and how far it may differ."""

    def __init__(self, path: str | os.PathLike, identity: Any) -> None:
        self.path, self.identity, self.due = Path(path), np.asarray(identity), 0.0

    def restore(self, run: PyTree, history: PyTree, updates: int) -> tuple[PyTree, int]:
        """Fill `history` from the file, and return the saved run and its number of rounds."""
        if not self.path.exists():
            return run, 0
        saved = archives.read(self.path)
        advice = "Delete it, or choose another path, to start afresh."
        if saved.get("kind") != "Checkpoint":
            raise ValueError(f"{self.path} exists and is no checkpoint. {advice}")
        fields = saved["fields"]
        leaves, structure = jax.tree.flatten(run)
        rows = jax.tree.leaves(history)

        def layout(state: list, history: list, identity: Any) -> list:
            return [
                identity.shape,
                *((x.shape, x.dtype) for x in state),
                *((x.shape[1:], x.dtype) for x in history),
            ]

        same = layout(fields["run"], fields["history"], fields["identity"]) == layout(
            leaves, rows, self.identity
        )
        if not same or (abs(fields["identity"] - self.identity)[:, 0] > self.identity[:, 1]).any():
            raise ValueError(
                f"{self.path} is the checkpoint of a run with another problem, key or settings. "
                f"{advice}"
            )
        done = fields["done"]
        if done > updates:
            raise ValueError(
                f"{self.path} is {done} updates in, and only {updates} are asked for. {advice}"
            )
        for whole, part in zip(rows, fields["history"], strict=True):
            whole[:done] = part
        return jax.tree.unflatten(structure, jax.device_put(fields["run"])), done

    def save(self, run: PyTree, history: PyTree, done: int, final: bool) -> None:
        began = time.monotonic()
        if began < self.due and not final:
            return
        rows = [x[:done] for x in jax.tree.leaves(history)]
        fields = {
            "run": jax.tree.leaves(run),
            "history": rows,
            "done": done,
            "identity": self.identity,
        }
        archives.write(self.path, {"kind": "Checkpoint", "fields": fields})
        now = time.monotonic()
        self.due = now + max(_LEAST_SECONDS, _PATIENCE * (now - began))
