"""Ways to move towards the fixed point of a discounted problem, between backups."""

import abc
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Scalar

from rlcontrol.core.arithmetic import on_cpu
from rlcontrol.core.arrays import as_count
from rlcontrol.core.batching import anywhere
from rlcontrol.models.kernels import Values
from rlcontrol.planning.backup import Lookahead
from rlcontrol.planning.linear import Split, by_factoring, by_sweeping


class Step(NamedTuple):
    """A correction to the values."""

    change: Split
    # The sweeps that it is worth; infinite for an exact solve.
    sweeps: Scalar
    # Whether the model has shown that it mixes slowly.
    slow: Array


class AbstractMethod(eqx.Module):
    max_steps: eqx.AbstractVar[int]

    def __check_init__(self) -> None:
        as_count("max_steps", self.max_steps)

    @abc.abstractmethod
    def step(self, chain: Lookahead, residual: Values, goal: Scalar, slow: Array) -> Step:
        """Approximate (I − γ P)⁻¹ residual for the current policy, ideally to within `goal`."""


class ValueIteration(AbstractMethod):
    """Repeat the backup, and stop on the span of the change.

    Example:
        >>> shop, objective = rl.problems.bike_stock(5), rl.Discounted(0.9)
        >>> bool(rl.solve(shop, objective, method=rl.ValueIteration()).converged)
        True
    """

    max_steps: int = eqx.field(static=True, default=10_000_000)

    def step(self, chain: Lookahead, residual: Values, goal: Scalar, slow: Array) -> Step:
        zero = jnp.zeros_like(goal)
        return Step(Split(zero, residual), zero + 1, slow)


class PolicyIteration(AbstractMethod):
    """Evaluate each policy exactly before improving it.

    Example:
        >>> shop, objective = rl.problems.bike_stock(5), rl.Discounted(0.9)
        >>> int(rl.solve(shop, objective, method=rl.PolicyIteration()).steps) < 10
        True
    """

    max_steps: int = eqx.field(static=True, default=100_000)

    def step(self, chain: Lookahead, residual: Values, goal: Scalar, slow: Array) -> Step:
        return Step(by_factoring(chain, residual), jnp.full_like(goal, jnp.inf), slow)


class Adaptive(AbstractMethod):
    """The default: sweep with each policy, and factor once sweeps have cost as much as that."""

    max_steps: int = eqx.field(static=True, default=1_000_000)

    def step(self, chain: Lookahead, residual: Values, goal: Scalar, slow: Array) -> Step:
        states = len(residual)

        def factor() -> Step:
            return PolicyIteration().step(chain, residual, goal, slow)

        def sweep() -> Step:
            change, sweeps, met = by_sweeping(
                chain, residual, goal, jnp.int32(max(16, states // 4))
            )
            return Step(change, sweeps.astype(goal.dtype), ~met)

        # A GPU factors a batch of small matrices faster than it launches sweeps.
        if not on_cpu() and states <= 128:
            return factor()
        return jax.lax.cond(anywhere(slow), factor, sweep)
