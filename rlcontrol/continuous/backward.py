"""Deep backward dynamic programming: one regression for each time step, from the horizon back."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, Unpack

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree, Scalar

from rlcontrol.continuous.bsde import pilot_units
from rlcontrol.continuous.neural import (
    AbstractSolver,
    Learned,
    Network,
    NeuralSolution,
    Units,
    optimiser_for,
    trained,
)
from rlcontrol.continuous.paths import forward, increments
from rlcontrol.continuous.problems import SemilinearPDE, State, check_kind, traced, transposed_times
from rlcontrol.core.arrays import as_count, row, with_row
from rlcontrol.core.closures import Closure, spec
from rlcontrol.core.memory import require_memory
from rlcontrol.core.optimisers import Optimiser
from rlcontrol.core.training import Loop

# The first regression starts from nothing; the others start from the one before.
_FIRST_EFFORT = 10


class Regressions(eqx.Module):
    """What `record` gets from `dbdp`. `parameters` has an entry for each time step."""

    parameters: PyTree
    units: Units
    states: Array
    noise: Array
    # For the multistep form: what each path goes on to collect, less its martingale part.
    targets: Array
    value: Scalar
    # Sums over the steps so far of the residuals' mean square, and of their mean's variance.
    squares: Array


class _Backward(AbstractSolver):
    problem: SemilinearPDE
    obstacle: Closure | None
    network: Network
    first: PyTree
    optimiser: Optimiser
    steps: int = eqx.field(static=True)
    iterations: int = eqx.field(static=True)
    batch: int = eqx.field(static=True)
    paths: int = eqx.field(static=True)
    multistep: bool = eqx.field(static=True)
    differentiate: bool = eqx.field(static=True)

    @property
    def dt(self) -> Scalar:
        return self.problem.duration() / self.steps

    def init(self, key: Array) -> Regressions:
        pde = self.problem
        noise = increments(pde, key, self.steps, self.paths, pde.duration())
        states, zero = forward(pde, noise), jnp.zeros((), pde.dtype)
        stacked = jax.tree.map(
            lambda x: jnp.broadcast_to(x, (self.steps + 1, *x.shape)), self.first
        )
        targets = jax.vmap(lambda x: self._stopped(pde.duration(), x, pde.terminal(x)))(states[-1])
        kept = noise if self.multistep else noise[:, :0]
        return Regressions(
            stacked,
            pilot_units(pde, states[:, :1024]),
            states,
            kept,
            targets,
            zero,
            jnp.zeros(2, pde.dtype),
        )

    def _guess(self, parameters: PyTree, units: Units, t: Scalar, x: State) -> tuple[Scalar, Array]:
        """u and z, as corrections to the terminal condition; with all parameters zero they are that."""
        pde, ((shift, gates), weights) = self.problem, parameters

        def outputs(x: State) -> tuple[Scalar, Array]:
            found = self.network(weights, units.standard(x) / len(x) ** 0.5)
            final = pde.terminal(x)
            value = final + gates[0] * (final - units.level) + units.scale * (shift + found[0])
            return value, found[1:]

        if self.differentiate:
            (value, _), slope = jax.value_and_grad(outputs, has_aux=True)(x)
            return value, transposed_times(pde.diffusion(t, x), slope)
        value, slope = outputs(x)
        unit = units.scale / jnp.sqrt(pde.noise_size * pde.duration())
        return value, (1 + gates[1]) * pde.terminal_slope(t, x) + unit * slope

    def _stopped(self, t: Scalar, x: State, value: Scalar) -> Scalar:
        return value if self.obstacle is None else jnp.maximum(value, self.obstacle(t, x))

    def _value(self, stacked: PyTree, units: Units, k: Array, x: State) -> Scalar:
        value = self._guess(jax.tree.map(lambda p: row(p, k), stacked), units, k * self.dt, x)[0]
        return self._stopped(
            k * self.dt, x, jnp.where(k == self.steps, self.problem.terminal(x), value)
        )

    def value_at(self, stacked: PyTree, units: Units, t: Scalar, x: State) -> Scalar:
        k = jnp.round(t / self.dt).astype(jnp.int32)
        return jnp.where(
            (k >= 0) & (k <= self.steps),
            self._value(stacked, units, jnp.clip(k, 0, self.steps), x),
            jnp.nan,
        )

    def step(self, state: Regressions, round: Array, key: Array) -> Regressions:
        pde, units, dt, k = self.problem, state.units, self.dt, self.steps - 1 - round
        t, points = k * dt, row(state.states, k)

        def samples(key: Array, rows: Array) -> tuple[Array, Array, Array]:
            """Points, increments, and the targets that follow them."""
            if self.multistep:
                return points[rows], row(state.noise, k)[rows], state.targets[rows]
            # Each point steps both ways, which cancels the noise that is linear in the step.
            x = jnp.tile(points[rows[: len(rows) // 2]], (2, 1))
            noise = increments(pde, key, 1, len(rows), dt, True)[0]
            return (
                x,
                noise,
                jax.vmap(
                    lambda x, dw: self._value(
                        state.parameters, units, k + 1, pde.advance(t, x, dt, dw)
                    )
                )(x, noise),
            )

        def residuals(parameters: PyTree, data: tuple[Array, Array, Array]) -> tuple[Array, Array]:
            def one(x: State, dw: Array, target: Scalar) -> tuple[Scalar, Scalar]:
                y, z = self._guess(parameters, units, t, x)
                return target + pde.driver(t, x, y, z) * dt - (z * dw).sum() - y, y

            return jax.vmap(one)(*data)

        def loss(missed: Array) -> Scalar:
            if self.multistep:
                return (missed**2).mean()
            # A pair's mean tells of u, and its difference of z, but only in proportion to the step.
            up, down = missed.reshape(2, -1)
            return ((up + down) ** 2 + self.steps * (up - down) ** 2).mean()

        def descend(i: Array, carry: tuple[PyTree, PyTree]) -> tuple[PyTree, PyTree]:
            row_key, noise_key = jax.random.split(jax.random.fold_in(key, i + 1))
            data = samples(noise_key, jax.random.randint(row_key, (self.batch,), 0, self.paths))
            gradient = jax.grad(lambda p: loss(residuals(p, data)[0] / units.scale))(carry[0])
            return self.optimiser.step(gradient, carry[1], carry[0])

        def descent(turn: Array, parameters: PyTree) -> PyTree:
            first, begin = turn * self.iterations, (parameters, self.optimiser.first)
            return jax.lax.fori_loop(first, first + self.iterations, descend, begin)[0]

        parameters = jax.tree.map(lambda p: row(p, k + 1), state.parameters)
        (shift, gates), weights = jax.lax.fori_loop(
            0, jnp.where(round == 0, _FIRST_EFFORT, 1), descent, parameters
        )
        missed, values = residuals(((shift, gates), weights), samples(key, jnp.arange(self.paths)))
        # What descent leaves in the mean would add up over the steps, so it is taken out exactly.
        parameters = ((shift + missed.mean() / units.scale, gates), weights)
        stacked = jax.tree.map(
            lambda whole, new: with_row(whole, k, new), state.parameters, parameters
        )
        values, targets = values + missed.mean(), values + missed
        stopped = jax.vmap(lambda x, y: self._stopped(t, x, y))(points, values)
        pairs = missed if self.multistep else missed.reshape(2, -1).mean(0)
        squares = jnp.stack([missed.var(), pairs.var() / len(pairs)]) + (
            0 if self.multistep else state.squares
        )
        targets = jnp.where(stopped > values, stopped, targets)
        return dataclasses.replace(
            state, parameters=stacked, targets=targets, value=stopped.mean(), squares=squares
        )

    def conclude(self, state: Regressions, key: Array) -> tuple[NeuralSolution, Array]:
        mismatch, error = jnp.sqrt(state.squares)
        function = Learned(
            self, dataclasses.replace(state, states=None, noise=None, targets=None), "value_at"
        )
        found = NeuralSolution(state.value, error, mismatch=mismatch, value_function=function)
        return found, state.units.dwarfed_by(mismatch, state.value)


def dbdp(
    problem: SemilinearPDE,
    *,
    key: Array,
    multistep: bool = False,
    differentiate: bool = False,
    obstacle: Callable[[Scalar, Array], Any] | None = None,
    steps: int = 240,
    iterations: int = 500,
    batch: int = 256,
    paths: int = 2**13,
    network: Any = None,
    learning_rate: Any = None,
    optimizer: Any = None,
    **loop: Unpack[Loop],
) -> NeuralSolution:
    """Solve a semilinear equation backwards in time, after Huré, Pham and Warin.

    It is slower than `deep_bsde`, but copes with long horizons and gives `value_function`.

    Args:
        multistep: Regress on all that a path goes on to collect, after Germain, Pham and Warin.
        differentiate: Take z from the gradient of the value, instead of from outputs of its own.
        obstacle: `obstacle(t, x)` is the reward for stopping, which is then allowed at every step.
        steps: The time steps, each with a regression. The history has an entry for each.
        iterations: The optimiser's steps in each regression.
        paths: The paths that supply the points.
        network: An equinox module from d standardised inputs to 1 + m numbers: u, then z.

    The other arguments are those of `deep_policy`.

    Example:
        >>> wave = rl.continuous.examples.cosine(5)
        >>> found = rl.continuous.dbdp(wave.problem, steps=10, iterations=30, key=jax.random.key(0))
        >>> bool(abs(found.value - wave.value) < 0.1)
        True
    """
    check_kind(problem, "dbdp", SemilinearPDE)
    if loop.get("resume") is not None:
        raise ValueError(
            "dbdp ends at time 0, so there is nothing to resume. To survive a kill, use "
            "checkpoint=."
        )
    size, dtype = len(problem.initial), problem.dtype
    sizes = (
        as_count("steps", steps),
        as_count("iterations", iterations),
        as_count("batch", batch, 2),
        as_count("paths", paths, 4),
    )
    require_memory(
        4 * steps * paths * (size + problem.noise_size) * dtype.itemsize,
        "The paths",
        "Use fewer paths or steps.",
    )
    obstacle = (
        None
        if obstacle is None
        else traced("obstacle", obstacle, (), t=spec(dtype), x=spec(dtype, size))
    )
    network = Network.of(network, size, 1 + problem.noise_size, 32, problem)
    first = ((jnp.zeros((), dtype), jnp.zeros(2, dtype)), network.weights)
    optimiser = optimiser_for(
        first,
        optimizer,
        learning_rate,
        iterations,
        0.03 / math.sqrt(steps),
        warm_up=iterations // 10,
    )
    solver = _Backward(
        problem, obstacle, network, first, optimiser, *sizes, bool(multistep), bool(differentiate)
    )
    return dataclasses.replace(trained(solver, steps, key, loop), run=None)
