"""The one training loop: keys, history, progress and resuming for every learner."""

import abc
import dataclasses
import functools
import os
import time
from collections.abc import Callable
from typing import Any, TypedDict

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from rlcontrol.core.arithmetic import reduce_together
from rlcontrol.core.arrays import as_count, as_key, is_key, is_traced, with_row
from rlcontrol.core.batching import in_turn
from rlcontrol.core.checkpoints import Checkpoint
from rlcontrol.core.checks import Fault, enforce, without_derivative
from rlcontrol.core.closures import Closure, fingerprints
from rlcontrol.core.compiling import compiled
from rlcontrol.core.memory import require_memory, size_of
from rlcontrol.core.progress import progress_bar

_SECONDS_PER_CHUNK = 0.25


class AbstractLearner(eqx.Module):
    """A way to improve a state, one round at a time."""

    @abc.abstractmethod
    def init(self, key: Array) -> PyTree:
        """The state before any round."""

    @abc.abstractmethod
    def step(self, state: Any, round: Array, key: Array) -> PyTree:
        """The state after one more round; rounds count from 0."""

    @abc.abstractmethod
    def subject(self) -> PyTree:
        """What is being learned about, which must not change when a run is resumed."""

    @abc.abstractmethod
    def summary(self, state: Any) -> PyTree:
        """What the history holds by default."""


class Run(eqx.Module):
    """Where a training run stands: all that is needed to carry on."""

    state: Any
    rounds: Array
    # A sketch of the learner's subject.
    subject: Array


class Loop(TypedDict, total=False):
    """The options of `train` that every learner passes on."""

    record: Callable[[Any], PyTree] | None
    resume: Any
    progress: bool | None
    checkpoint: str | os.PathLike | None


class _Job(eqx.Module):
    learner: AbstractLearner
    record: Closure | None
    run: Run
    key: Array

    def entry(self, state: PyTree) -> PyTree:
        return self.learner.summary(state) if self.record is None else self.record(state)

    def advance(self, run: Run) -> tuple[Run, PyTree]:
        # A round's key depends on its number alone, so chunks and resuming change nothing.
        state = self.learner.step(run.state, run.rounds, jax.random.fold_in(self.key, run.rounds))
        return Run(state, run.rounds + 1, run.subject), self.entry(state)


def train(
    learner: AbstractLearner,
    *,
    updates: int,
    key: Array,
    record: Callable[[Any], PyTree] | None = None,
    resume: Any = None,
    checkpoint: str | os.PathLike | None = None,
    progress: bool | None = None,
    **unknown: Any,
) -> tuple[Run, PyTree]:
    """Run `updates` rounds, and return where they ended and one history entry for each.

    `resume` is an earlier result, which holds its `run`.
    """
    if unknown:
        raise TypeError(f"This learner has no option {min(unknown)!r}. Its docstring lists them.")
    updates = as_count("updates", updates, least=0)
    run, key = _begin(learner, as_key(key))
    if resume is not None:
        if not isinstance(getattr(resume, "run", None), Run):
            raise ValueError(
                "resume must be the result of an earlier call (for a file, from load), got "
                f"{type(resume).__name__}."
            )
        run = _resumed(resume.run, run)
    job = _Job(learner, None if record is None else Closure(record, run.state), run, key)
    entry = jax.eval_shape(_first_entry, job)
    require_memory(updates * size_of(entry), "The history", "Record less, or use fewer updates.")
    if is_traced(job):
        if checkpoint is not None:
            raise ValueError(
                "A run under jit or vmap cannot write a checkpoint. Run it in parts, with resume=."
            )
        return _scan(job, updates)
    saver = None if checkpoint is None else Checkpoint(checkpoint, _identity(job))
    return _in_chunks(job, updates, entry, progress, saver)


@jax.jit
def _begin(learner: AbstractLearner, key: Array) -> tuple[Run, Array]:
    first, later = jax.random.split(key)
    return Run(learner.init(first), jnp.zeros((), jnp.int32), _sketch(learner.subject())), later


@jax.jit
def _first_entry(job: _Job) -> PyTree:
    return job.entry(job.run.state)


def _sketch(tree: PyTree) -> Array:
    """For each leaf, a sum with uneven weights, and how far rounding alone could move it."""

    def one(leaf: Array) -> Array:
        leaf = jax.lax.stop_gradient(jax.random.key_data(leaf) if is_key(leaf) else leaf)
        leaf = jnp.atleast_1d(leaf)
        weights = (jnp.arange(leaf.size, dtype=jnp.uint32) + 1) * jnp.uint32(2654435761) | 1
        weights = weights.reshape(leaf.shape)
        if not jnp.issubdtype(leaf.dtype, jnp.inexact):
            total = (leaf.astype(jnp.uint32) * weights).sum(dtype=jnp.uint32)
            return jnp.array([total % 999983, 0], jnp.float32)
        uneven = (weights / 2.0**32 - 0.5).astype(jnp.float32)
        terms = jnp.where(jnp.isfinite(leaf), leaf, 0).astype(jnp.float32) * uneven
        sums, peaks = reduce_together((terms, jnp.add, 0), (jnp.abs(terms), jnp.maximum, 0))
        return jnp.array([sums.sum(), 1e-4 * peaks.max(initial=0) * leaf.size**0.5], jnp.float32)

    return jnp.array(
        [one(jnp.asarray(leaf)) for leaf in jax.tree.leaves((tree, fingerprints(tree)))]
    )


@jax.jit
def _identity(job: _Job) -> Array:
    """A sketch of all that decides a run: its numbers, its key, and its modules' names and sizes."""

    def described(node: Any) -> list[str]:
        if isinstance(node, eqx.Module):
            parts = [getattr(node, field.name) for field in dataclasses.fields(node)]
            return [type(node).__name__, *(text for part in parts for text in described(part))]
        return [str(node)] if isinstance(node, int | str) else []

    text = " ".join(described(job.learner)).encode()
    return _sketch((job, np.frombuffer(text, np.uint8)))


def _resumed(resume: Run, fresh: Run) -> Run:
    if np.ndim(resume.rounds):
        raise ValueError("resume holds a batch of runs. Resume them under jax.vmap, as they began.")
    advice = (
        "resume comes from another learner, model, policy or objective. To begin from its "
        "values, pass start=."
    )
    leaves, (expected, structure) = jax.tree.leaves(resume), jax.tree.flatten(fresh)
    if [(x.shape, x.dtype) for x in leaves] != [(x.shape, x.dtype) for x in expected]:
        raise ValueError(advice)
    changed = (abs(resume.subject[:, 0] - fresh.subject[:, 0]) > fresh.subject[:, 1]).any()
    return enforce(jax.tree.unflatten(structure, leaves), [Fault(changed, advice)])


@functools.partial(jax.jit, static_argnums=1)
def _scan(job: _Job, updates: int) -> tuple[Run, PyTree]:
    def rounds(job: _Job) -> tuple[Run, PyTree]:
        return jax.lax.scan(lambda run, _: job.advance(run), job.run, length=updates)

    message = "A training run cannot be differentiated. Differentiate solve or evaluate instead."
    return in_turn(rounds)(without_derivative(job, message))


@functools.partial(compiled, static_argnums=3)
def _chunk(job: _Job, run: Run, count: Any, capacity: int) -> tuple[Run, PyTree]:
    """`count` rounds. The count is no constant, so that one compilation serves every chunk."""

    def one(index: Array, carry: tuple[Run, PyTree]) -> tuple[Run, PyTree]:
        run, entry = job.advance(carry[0])
        return run, jax.tree.map(lambda rows, new: with_row(rows, index, new), carry[1], entry)

    empty = jax.tree.map(lambda x: jnp.zeros((capacity, *x.shape), x.dtype), _first_entry(job))
    return jax.lax.fori_loop(0, count, one, (run, empty))


def _in_chunks(
    job: _Job, updates: int, entry: PyTree, progress: bool | None, saver: Checkpoint | None
) -> tuple[Run, PyTree]:
    capacity = int(np.clip(2**22 // max(size_of(entry), 1), 1, 4096))
    history = jax.tree.map(lambda x: np.empty((updates, *x.shape), x.dtype), entry)
    run, done, count = job.run, 0, 1
    if saver is not None:
        run, done = saver.restore(run, history, updates)
    with progress_bar(updates, "round", progress) as advance:
        advance(done)
        while done < updates:
            count, began = min(count, capacity, updates - done), time.perf_counter()
            run, part = _chunk(job, run, np.int32(count), capacity)
            for whole, rows in zip(jax.tree.leaves(history), jax.tree.leaves(part), strict=True):
                whole[done : done + count] = np.asarray(rows)[:count]
            done += count
            advance(count)
            pace = _SECONDS_PER_CHUNK / max(time.perf_counter() - began, 1e-6)
            count = max(1, int(count * min(pace, 16)))
            if saver is not None:
                saver.save(run, history, done, final=done == updates)
    return run, jax.device_put(history)
