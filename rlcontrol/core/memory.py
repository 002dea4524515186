"""Refusing a job that cannot fit, before it starts."""

import functools
import math
from pathlib import Path

import jax
import psutil
from jaxtyping import PyTree


@functools.cache
def device_memory() -> int:
    """The bytes that the default device has in all."""
    limit = (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit")
    if limit:
        return limit
    # A container is killed at its own limit, which may be far below the machine's.
    container = Path("/sys/fs/cgroup/memory.max")
    text = container.read_text().strip() if container.exists() else ""
    total = psutil.virtual_memory().total
    return min(total, int(text)) if text.isdigit() else total


def size_of(tree: PyTree) -> int:
    return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def require_memory(size: float, what: str, way_out: str) -> None:
    if size > device_memory():
        raise TooLargeError(
            f"{what} would take {size / 1e9:,.1f} GB, and the device has "
            f"{device_memory() / 1e9:,.1f} GB. {way_out}"
        )


class TooLargeError(ValueError, MemoryError):
    """A job was refused because it cannot fit in the device's memory.

    Example:
        >>> try:
        ...     rl.problems.bike_stock(capacity=10**7)
        ... except rl.TooLargeError as error:
        ...     print(error)
        This shop ...
    """
