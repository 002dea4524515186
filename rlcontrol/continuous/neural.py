"""What the neural solvers share: networks on standardised inputs, descent, and the result."""

import abc
import dataclasses
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, PyTree, Scalar

from rlcontrol.continuous.problems import AbstractDiffusion, State, as_point
from rlcontrol.core.checks import ConvergenceError, Fault, checked
from rlcontrol.core.labels import summary
from rlcontrol.core.optimisers import Optimiser, chosen
from rlcontrol.core.training import AbstractLearner, Loop, Run, train


class Network(eqx.Module):
    """An equinox module, split into the weights to train and the rest."""

    weights: PyTree
    fixed: PyTree
    rest: Any = eqx.field(static=True)

    @classmethod
    def of(
        cls,
        module: Any,
        inputs: int,
        outputs: int,
        width: int,
        problem: AbstractDiffusion,
        seed: int = 0,
    ) -> "Network":
        """The user's module, or two SiLU layers whose output starts at zero."""
        if module is None:
            module = _default(inputs, outputs, width, problem.dtype, seed)
        weights, rest = eqx.partition(module, eqx.is_inexact_array)
        network = cls(weights, *eqx.partition(rest, eqx.is_array))
        try:
            size = jax.eval_shape(
                lambda x: network(weights, x), jnp.zeros(inputs, problem.dtype)
            ).size
        except (TypeError, ValueError) as error:
            raise ValueError(f"The network must take a vector of {inputs} inputs.") from error
        if size != outputs:
            raise ValueError(f"The network must return {outputs} numbers, got {size}.")
        return network

    def __call__(self, weights: PyTree, inputs: Array) -> Array:
        return jnp.ravel(eqx.combine(weights, self.fixed, self.rest)(inputs)).astype(inputs.dtype)


@eqx.filter_jit
def _default(inputs: int, outputs: int, width: int, dtype: Any, seed: int) -> eqx.nn.MLP:
    module = eqx.nn.MLP(
        inputs, outputs, width, 2, jax.nn.silu, dtype=dtype, key=jax.random.key(seed)
    )
    return eqx.tree_at(
        lambda m: m.layers[-1], module, replace_fn=lambda layer: jax.tree.map(jnp.zeros_like, layer)
    )


class Units(eqx.Module):
    """From pilot paths: where the states lie, and how large and how varied the values are."""

    centre: State
    spread: State
    level: Scalar
    scale: Scalar

    @classmethod
    def of(cls, states: Array, values: Array) -> "Units":
        centre = jnp.nanmean(jnp.where(jnp.isfinite(states), states, jnp.nan), (0, 1))
        level = jnp.nanmean(values)
        spread, scale = jnp.sqrt(jnp.nanmean((states - centre) ** 2, (0, 1))), jnp.nanstd(values)
        return cls(centre, spread_or_size(spread, centre), level, spread_or_size(scale, level))

    def standard(self, x: State) -> State:
        return (x - self.centre) / self.spread

    def dwarfed_by(self, mismatch: Scalar, value: Scalar) -> Array:
        """Whether a mismatch is far larger than the values vary."""
        return mismatch > 3 * self.scale + 1e-2 * jnp.abs(value)


def spread_or_size(spread: Array, centre: Array) -> Array:
    size = jnp.where(centre == 0, 1, jnp.abs(centre))
    return jnp.where(spread > 1e-5 * jnp.abs(centre), spread, size)


def clock(problem: Any, t: Scalar) -> Scalar:
    """Time from -1 to 1; always 0 without a horizon."""
    return jnp.zeros((), t.dtype) if problem.horizon is None else 2 * t / problem.horizon - 1


def optimiser_for(
    parameters: PyTree,
    optimizer: Any,
    learning_rate: Any,
    updates: int,
    peak: float = 1e-2,
    warm_up: int = 0,
) -> Optimiser:
    """By default, Adam with a rate that falls like a cosine. The tiny eps frees it of units."""
    schedule = optax.warmup_cosine_decay_schedule(0, peak, warm_up, max(updates, 1), peak / 100)
    return Optimiser(chosen(optimizer, learning_rate, schedule, b2=0.99, eps=1e-15), parameters)


class Descent(eqx.Module):
    """What `record` gets from a neural solver."""

    parameters: PyTree
    optimiser: PyTree
    units: Units
    # What the history shows: this round's estimate of the value.
    value: Scalar
    loss: Scalar


class NeuralSolution(eqx.Module):
    """What a neural solver found. Its errors are measured on fresh samples; None if they do not apply.

    Attributes:
        value: At time 0 in `initial`.
        standard_error: Of `value`, from sampling alone.
        step_error: For `deep_policy`, the time-step error that was taken off `value`.
        mismatch: The root mean square of what should be zero: the terminal mismatch, or the
            residual of the equation.
        policy: `policy(t, x)`, for a control problem.
        value_function: `value_function(t, x)`, from `dbdp` and `deep_galerkin`.
        history: The estimate of the value in each update.

    Example:
        >>> lq = rl.continuous.examples.lq()
        >>> found = rl.continuous.deep_policy(lq.problem, updates=50, paths=2048, key=jax.random.key(0))
        >>> found.policy(0.0, lq.problem.initial).shape, found.history.shape
        ((1,), (50,))
    """

    value: Scalar
    standard_error: Any = None
    step_error: Any = None
    mismatch: Any = None
    policy: Any = None
    value_function: Any = None
    history: Any = None
    run: Any = None

    def __repr__(self) -> str:
        names = ("value", "standard_error", "step_error", "mismatch")
        return summary(self, **{name: getattr(self, name) for name in names})


class Learned(eqx.Module):
    """One of a solver's methods, with what it learned. Call it as `function(t, x)`."""

    solver: Any
    state: Any
    method: str = eqx.field(static=True)

    def __call__(self, t: Any, x: Any) -> Array:
        return _call(self, *as_point(self.solver.problem, t, x))


@jax.jit
def _call(learned: Learned, t: Scalar, x: State) -> Array:
    return getattr(learned.solver, learned.method)(
        learned.state.parameters, learned.state.units, t, x
    )


class AbstractSolver(AbstractLearner):
    problem: Any

    @abc.abstractmethod
    def conclude(self, state: Any, key: Array) -> tuple[NeuralSolution, Array]:
        """The result, and whether it is worse than no training at all."""

    def subject(self) -> PyTree:
        return self.problem

    def summary(self, state: Any) -> Scalar:
        return state.value


class AbstractDescent(AbstractSolver):
    """One step down a sampled loss in each round."""

    first: PyTree
    optimiser: Optimiser

    @abc.abstractmethod
    def units(self, key: Array) -> Units: ...

    @abc.abstractmethod
    def loss(self, parameters: PyTree, units: Units, key: Array) -> tuple[Scalar, Scalar]:
        """The loss, and the estimate of the value."""

    def init(self, key: Array) -> Descent:
        zero = jnp.zeros((), self.problem.dtype)
        return Descent(self.first, self.optimiser.first, self.units(key), zero, zero)

    def step(self, state: Descent, round: Array, key: Array) -> Descent:
        (loss, value), gradient = jax.value_and_grad(
            lambda p: self.loss(p, state.units, key), has_aux=True
        )(state.parameters)
        return Descent(
            *self.optimiser.step(gradient, state.optimiser, state.parameters),
            state.units,
            value,
            loss,
        )


def trained(solver: AbstractSolver, updates: int, key: Array, loop: Loop) -> NeuralSolution:
    run, history = train(solver, updates=updates, key=key, **loop)
    return dataclasses.replace(_concluded(solver, run, key), history=history)


@checked
def _concluded(solver: AbstractSolver, run: Run, key: Array) -> tuple[NeuralSolution, list[Fault]]:
    found, worse = solver.conclude(run.state, jax.random.fold_in(key, 2**31 - 1))
    numbers = [x for x in (found.value, found.standard_error, found.mismatch) if x is not None]
    advice = (
        "Check that paths stay where the functions are defined (action_bounds and step= can keep "
        "them there), take more time steps, or pass a learning_rate below the default 0.01."
    )
    faults = [
        Fault(
            ~jnp.isfinite(jnp.array(numbers)).all(),
            f"Training diverged: the result is not finite. {advice}",
            kind=ConvergenceError,
        ),
        Fault(
            worse,
            f"Training diverged: the result is far worse than where it began. {advice}",
            kind=ConvergenceError,
        ),
    ]
    return dataclasses.replace(found, run=run), faults
