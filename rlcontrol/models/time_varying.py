"""Models that change from step to step."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PyTree

from rlcontrol.core.arrays import as_count, row
from rlcontrol.core.checks import Fault, any_fault, checked, collecting
from rlcontrol.core.closures import Closure, as_params, check_arguments, spec
from rlcontrol.core.labels import Labels
from rlcontrol.models.base import AbstractModel, AbstractStationaryModel, check_model, stack
from rlcontrol.models.validation import Masks


class TimeVarying(AbstractModel):
    """A model for each step of a finite horizon.

    Args:
        model_at: `model_at(t, params)` returns the model of step t, which is traced. It runs
            inside the solver's loop, and the arrays that do not depend on t are stored once.
            A list of models of one form and size works too.
        horizon: The number of steps; for a list, its length.
        params: A pytree handed to `model_at`.
        allowed: Forbids actions at every step, beside those that each step's model forbids.
        terminal: Adds terminal states to step 0's, which are terminal throughout.
        initial: Replaces step 0's start.

    Example:
        >>> def shop_at(t, prices):
        ...     return rl.problems.bike_stock(5, price=prices[t])
        >>> season = rl.TimeVarying(shop_at, 3, params=jnp.array([9.0, 12.0, 7.0]))
        >>> rl.solve(season, rl.FiniteHorizon(3)).policy.shape
        (3, 6)
    """

    build: Closure
    first: AbstractStationaryModel
    masks: Masks
    steps: int = eqx.field(static=True)
    calls_functions: ClassVar[bool] = True

    def __init__(
        self,
        model_at: Callable[[Array, Any], AbstractStationaryModel]
        | Sequence[AbstractStationaryModel],
        horizon: int | None = None,
        *,
        params: PyTree = None,
        allowed: Any = None,
        terminal: Any = None,
        initial: Any = None,
        state_labels: Any = None,
        action_labels: Any = None,
    ) -> None:
        if not callable(model_at):
            models = list(model_at)
            if horizon not in (None, len(models)):
                raise ValueError(f"horizon is {horizon}, but the list has {len(models)} models.")
            model_at, horizon, params = _member, len(models), stack(models)
        else:
            check_arguments("model_at", model_at, "t", "params")
        self.steps = as_count("horizon", horizon)
        build = Closure(functools.partial(_step, model_at, as_params(params)), spec(jnp.int32))
        example = jax.eval_shape(lambda: build(jnp.int32(0))[0])
        masks = Masks.given(
            example.allowed.shape,
            example.dtype,
            allowed,
            terminal,
            initial,
            state_labels,
            action_labels,
        )
        if masks.labels == Labels():
            masks = masks._replace(labels=example.labels)
        self.build, self.first, self.masks = _check_steps(build, masks, steps=self.steps)

    @property
    def allowed(self) -> Bool[Array, "S A"]:
        return self.first.allowed

    @property
    def terminal(self) -> Bool[Array, " S"]:
        return self.first.terminal

    @property
    def initial(self) -> Float[Array, " S"]:
        return self.first.initial

    @property
    def labels(self) -> Labels:
        return self.masks.labels

    @property
    def horizon(self) -> int:
        return self.steps

    def at(self, t: Any) -> AbstractStationaryModel:
        return _at(self, jnp.asarray(t, jnp.int32))

    def allowed_over_time(self) -> Bool[Array, "*T S A"]:
        if not self.build.varies_with(0)[0].allowed:
            return self.allowed
        return _allowed_by_step(self)

    def to_dense(self) -> "TimeVarying":
        return TimeVarying(
            lambda t, model: model.at(t).to_dense(),
            self.steps,
            params=self,
            state_labels=self.state_labels,
            action_labels=self.action_labels,
        )


@functools.partial(jax.jit, inline=True)
def _at(whole: TimeVarying, t: Array) -> AbstractStationaryModel:
    (model, _), (varies, _) = whole.build(t), whole.build.varies_with(0)
    # What is taken from step 0 is not computed again: XLA drops the unused copy.
    model = jax.tree.map(lambda v, now, first: now if v else first, varies, model, whole.first)
    return _masked(model, whole.masks)[0]


@jax.jit
def _allowed_by_step(model: TimeVarying) -> Bool[Array, "T S A"]:
    return jax.lax.map(lambda t: model.at(t).allowed, jnp.arange(model.steps))


def _member(t: Array, models: AbstractStationaryModel) -> AbstractStationaryModel:
    return jax.tree.map(lambda leaf: row(leaf, t), models)


def _step(model_at: Callable, params: PyTree, t: Array) -> tuple[AbstractModel, list[Fault]]:
    with collecting() as faults:
        model = model_at(t, params)
    if not isinstance(model, AbstractStationaryModel):
        raise ValueError(f"Each step needs a model such as MDP, got {type(model).__name__}.")
    check_model(model)
    return model, faults


def _masked(
    model: AbstractStationaryModel, masks: Masks
) -> tuple[AbstractStationaryModel, list[Fault]]:
    """`model` under the masks that hold at every step."""
    masks = masks._replace(terminal=masks.terminal | model.terminal)
    allowed = model.allowed if masks.allowed is None else model.allowed & masks.allowed
    masks, faults = masks._replace(allowed=allowed).completed(allowed, model.dtype)
    return eqx.tree_at(lambda m: (m.allowed, m.terminal, m.initial), model, masks[:3]), faults


@checked
def _check_steps(build: Closure, masks: Masks, *, steps: int) -> tuple[tuple, list[Fault]]:
    """Look at every step once, so that solvers need not."""
    first, _ = build(jnp.int32(0))
    masks = masks._replace(terminal=masks.ends(first.num_states) | first.terminal)
    if masks.initial is None:
        masks = masks._replace(initial=first.initial)

    def faults_at(t: Array) -> list[Fault]:
        model, faults = build(t)
        message = (
            "model_at looks up entry {index} of an array that has {size}. Is it shorter than the "
            "horizon?"
        )
        overruns = [
            Fault((i < 0) | (i >= n), message, index=i, size=n) for i, n in build.lookups_by_last(t)
        ]
        return overruns + faults + _masked(model, masks)[1]

    failed = jax.lax.map(lambda t: any_fault(faults_at(t)), jnp.arange(steps, dtype=jnp.int32))
    worst = failed.argmax().astype(jnp.int32)
    faults = [f.restated("At step {step}: ", step=worst) for f in faults_at(worst)]
    return (build, _masked(first, masks)[0], masks), faults
