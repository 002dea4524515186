"""Saving and loading. Files hold public fields only, so that the inside is free to change."""

import dataclasses
import os
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from rlcontrol.core import archives
from rlcontrol.core.labels import Labels
from rlcontrol.core.memory import require_memory, size_of
from rlcontrol.core.training import Run
from rlcontrol.interop.log_models import LoggedMDP
from rlcontrol.learning.fit import Fit
from rlcontrol.models.base import AbstractModel, check_model
from rlcontrol.models.conversions import require_outcomes
from rlcontrol.models.dense import MDP
from rlcontrol.models.dynamics import DynamicsMDP
from rlcontrol.models.post_decision import PostDecisionMDP
from rlcontrol.models.sparse import SparseMDP
from rlcontrol.models.time_varying import TimeVarying
from rlcontrol.planning.solution import Solution
from rlcontrol.risk.laws import ReturnDistribution
from rlcontrol.risk.targets import TargetPolicy
from rlcontrol.risk.verbs import RiskSolution
from rlcontrol.sampling.rollouts import Episodes

_MASKS = ("allowed", "terminal", "initial")
_MODELS = {
    "MDP": (MDP, ("transitions", "rewards")),
    "SparseMDP": (SparseMDP, ("next_states", "probabilities", "rewards")),
    "LoggedMDP": (
        LoggedMDP,
        ("next_states", "probabilities", "rewards", "counts", "deviations", "starts"),
    ),
    "PostDecisionMDP": (PostDecisionMDP, ("after", "transitions", "rewards", "outcome_rewards")),
}
_RESULTS = {
    kind.__name__: kind
    for kind in (Solution, Episodes, Fit, ReturnDistribution, RiskSolution, TargetPolicy)
}


def save(path: str | os.PathLike, item: Any) -> None:
    """Write a model or a result, or a batch of them, to one .npz file.

    The file is replaced whole or not at all. Functions cannot be saved, so a model from
    `from_dynamics` is written as its `SparseMDP`, and a `TimeVarying` as its steps' numbers.

    Example:
        >>> import tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     rl.save(f"{folder}/shop.npz", rl.problems.bike_stock())
        ...     rl.load(f"{folder}/shop.npz")
        PostDecisionMDP(21 states, 21 actions, float32)
    """
    if isinstance(item, AbstractModel):
        content = _model_content(item)
    elif type(item) in _RESULTS.values():
        fields = {
            f.name: _plain(getattr(item, f.name))
            for f in dataclasses.fields(item)
            if f.name != "labels"
        }
        content = {"kind": type(item).__name__, "fields": fields}
    else:
        hint = " In continuous time, keep a training run with checkpoint=."
        raise ValueError(
            f"save takes a path, then a model or one of {', '.join(_RESULTS)} in discrete time; "
            f"got {type(item).__name__}.{hint * hasattr(item, 'run')}"
        )
    if hasattr(item, "labels"):
        content["labels"] = dataclasses.asdict(item.labels)
    archives.write(path, content)


def load(path: str | os.PathLike, *, dtype: Any = None) -> Any:
    """Read what `save` wrote. A model is checked as its constructor checks it.

    Args:
        dtype: Converts the floats. Without it, a float64 file needs JAX's x64 mode.

    Example:
        >>> import tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     rl.save(f"{folder}/best.npz", rl.solve(rl.MDP([[[1]]], [[2]]), rl.Discounted(0.5)))
        ...     rl.load(f"{folder}/best.npz").values.tolist()
        [4.0]
    """
    content = archives.read(path)

    def converted(leaf: Any) -> Any:
        if not isinstance(leaf, np.ndarray):
            return leaf
        if leaf.dtype.kind == "f":
            leaf = leaf.astype(dtype or leaf.dtype, copy=False)
            if jax.dtypes.canonicalize_dtype(leaf.dtype) != leaf.dtype:
                raise ValueError(
                    f"{path} holds float64, which JAX would round. Turn on jax_enable_x64, or "
                    f'pass dtype="float32" to accept that.'
                )
        return jnp.asarray(leaf)

    kind, fields = content["kind"], jax.tree.map(converted, content["fields"])
    labels = Labels(**content.get("labels", {}))
    if kind in _MODELS:
        return _model(kind, fields, labels, content.get("horizon"), content.get("varying", []))
    if kind == "Checkpoint":
        raise ValueError(
            f"{path} is a checkpoint. Repeat the call that wrote it, with checkpoint=."
        )
    if kind not in _RESULTS:
        raise ValueError(f"{path} holds a {kind}, which this rlcontrol does not know. Upgrade it.")
    if isinstance(fields.get("policy"), dict):
        fields["policy"] = TargetPolicy(**fields["policy"])
    if "run" in fields:
        fields["run"] = Run(**fields["run"])
    if "labels" in content:
        fields["labels"] = labels
        if kind == "Solution" and dtype is not None:
            fields["error_bound"] += jnp.finfo(dtype).eps * _largest_finite(
                fields["values"], fields["error_bound"].ndim
            )
    return _RESULTS[kind](**fields)


def _largest_finite(values: jax.Array, batch_axes: int) -> jax.Array:
    return jnp.where(jnp.isfinite(values), jnp.abs(values), 0).max(
        tuple(range(batch_axes, values.ndim))
    )


def _plain(node: Any) -> Any:
    """A field as dicts, lists and arrays."""
    if isinstance(node, Run):
        return {
            "state": jax.tree.leaves(node.state),
            "rounds": node.rounds,
            "subject": node.subject,
        }
    if callable(node):
        # A learned function's weights are in the run, from which a resumed call rebuilds it.
        return None
    if isinstance(node, eqx.Module):
        return {
            f.name: _plain(getattr(node, f.name))
            for f in dataclasses.fields(node)
            if not f.metadata.get("static")
        }
    if isinstance(node, dict):
        return {key: _plain(x) for key, x in node.items()}
    if isinstance(node, list | tuple):
        return (list if isinstance(node, list) else tuple)(map(_plain, node))
    return node


def _fields(model: Any) -> tuple[str, dict[str, Any]]:
    if isinstance(model, DynamicsMDP):
        require_outcomes(model, "The saved form", model.num_outcomes)
        return "SparseMDP", model.outcomes()._asdict() | {
            name: getattr(model, name) for name in _MASKS
        }
    kind = type(model).__name__
    return kind, {name: getattr(model, name) for name in _MODELS[kind][1] + _MASKS}


def _model_content(model: AbstractModel) -> dict[str, Any]:
    if model.horizon is None:
        kind, fields = _fields(model)
        return {"kind": kind, "fields": fields}
    check_model(model)
    kind, first = _fields(model.at(0))
    fields_at, times = lambda t: _fields(model.at(t))[1], jnp.arange(model.horizon)
    same = jax.lax.map(lambda t: jax.tree.map(jnp.array_equal, fields_at(t), first), times)
    varying = [name for name, flags in same.items() if flags is not None and not flags.all()]
    size = model.horizon * size_of([first[name] for name in varying])
    require_memory(
        2 * size, "The numbers of every step", "Save what the model is built from instead."
    )
    steps = jax.lax.map(
        lambda t: {name: x for name, x in fields_at(t).items() if name in varying}, times
    )
    return {"kind": kind, "fields": first | steps, "horizon": model.horizon, "varying": varying}


def _model(
    kind: str, fields: dict[str, Any], labels: Labels, horizon: int | None, varying: list[str]
) -> Any:
    def build(fields: dict[str, Any]) -> Any:
        if fields["terminal"].ndim > 1:
            return jax.vmap(build)(fields)
        model = _MODELS[kind][0](**fields, state_labels=labels.states, action_labels=labels.actions)
        # Normalising rows a second time would move their last digits.
        rows = fields["transitions"] if "transitions" in fields else fields["probabilities"].T

        def where(model: Any) -> tuple:
            stored = model if kind == "MDP" else model.stored
            return (
                stored.transitions if "transitions" in fields else stored.probabilities,
                model.initial,
            )

        return eqx.tree_at(
            where, model, jax.tree.map(_if_close, (rows, fields["initial"]), where(model))
        )

    if horizon is None:
        return build(fields)
    return TimeVarying(
        lambda t, saved: build({name: x[t] if name in varying else x for name, x in saved.items()}),
        horizon,
        params=fields,
    )


def _if_close(saved: jax.Array, built: jax.Array) -> jax.Array:
    return jnp.where(jnp.abs(saved - built) <= 3 * jnp.finfo(built.dtype).eps * built, saved, built)
