"""Ways to move towards the fixed point of a discounted problem, between backups."""

import abc
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Scalar

from rlcontrol.core.arithmetic import largest, on_cpu, unit_roundoff
from rlcontrol.core.arrays import as_count
from rlcontrol.core.batching import anywhere
from rlcontrol.models.kernels import Values
from rlcontrol.planning.backup import Lookahead
from rlcontrol.planning.linear import Split, by_factoring, by_krylov, by_sweeping


class Step(NamedTuple):
    """A correction to the values."""

    change: Split
    # The sweeps that it is worth; infinite for an exact solve.
    sweeps: Scalar
    # The evidence so far that the model mixes slowly; one is enough.
    slow: Array


class AbstractMethod(eqx.Module):
    max_steps: eqx.AbstractVar[int]

    def __check_init__(self) -> None:
        as_count("max_steps", self.max_steps)

    @abc.abstractmethod
    def step(
        self, lookahead: Lookahead, policy: Array, residual: Values, goal: Scalar, slow: Array
    ) -> Step:
        """Approximate (I − γ P)⁻¹ residual for the policy, ideally to within `goal`."""


class ValueIteration(AbstractMethod):
    """Repeat the backup, and stop on the span of the change.

    Example:
        >>> shop, objective = rl.problems.bike_stock(5), rl.Discounted(0.9)
        >>> bool(rl.solve(shop, objective, method=rl.ValueIteration()).converged)
        True
    """

    max_steps: int = eqx.field(static=True, default=10_000_000)

    def step(
        self, lookahead: Lookahead, policy: Array, residual: Values, goal: Scalar, slow: Array
    ) -> Step:
        zero = jnp.zeros_like(goal)
        return Step(Split(zero, residual), zero + 1, slow)


class PolicyIteration(AbstractMethod):
    """Evaluate each policy fully before improving it: by LU, or by BiCGStab if S is large.

    Example:
        >>> shop, objective = rl.problems.bike_stock(5), rl.Discounted(0.9)
        >>> int(rl.solve(shop, objective, method=rl.PolicyIteration()).steps) < 10
        True
    """

    max_steps: int = eqx.field(static=True, default=100_000)

    def step(
        self, lookahead: Lookahead, policy: Array, residual: Values, goal: Scalar, slow: Array
    ) -> Step:
        chain = lookahead.under(policy)
        if chain.factorable:
            change = by_factoring(chain, residual)
        else:
            goal = 100 * unit_roundoff(goal.dtype) * largest(residual)
            change = by_krylov(
                chain, residual, goal, jnp.minimum(20 / chain.complement + 100, 1e6)
            )[0]
        return Step(change, jnp.full_like(goal, jnp.inf), slow)


class Adaptive(AbstractMethod):
    """The default: sweep with each policy, and solve its system once sweeps prove slow."""

    max_steps: int = eqx.field(static=True, default=1_000_000)

    def step(
        self, lookahead: Lookahead, policy: Array, residual: Values, goal: Scalar, slow: Array
    ) -> Step:
        states, factorable = len(residual), lookahead.factorable

        def solve() -> Step:
            if factorable:
                return PolicyIteration().step(lookahead, policy, residual, goal, slow)
            change, sweeps, _ = by_krylov(lookahead.under(policy), residual, goal, 1000)
            return Step(change, sweeps.astype(goal.dtype), slow)

        def sweep() -> Step:
            limit = jnp.int32(max(16, states // 4) if factorable else 24)
            change, sweeps, met = by_sweeping(lookahead.under(policy), residual, goal, limit)
            # While the policy is still changing, a full evaluation would be thrown away.
            settled = goal < largest(residual) / 200
            weight = 1 if factorable else jnp.where(settled, 1 / 3, 1 / 64)
            return Step(
                change,
                sweeps.astype(goal.dtype),
                slow + jnp.where(met, 0, weight).astype(slow.dtype),
            )

        # A GPU factors a batch of small matrices faster than it launches sweeps.
        if not on_cpu() and states <= 128:
            return solve()
        return jax.lax.cond(anywhere(slow >= 1), solve, sweep)
