"""Markov chains on a grid that move like a diffusion."""

import itertools
import math

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, Scalar

from rlcontrol.continuous.problems import ControlProblem, State, columns
from rlcontrol.models.equations import Space


class Box(eqx.Module):
    """Increasing coordinates along each axis. Nodes are numbered in row-major order."""

    axes: list[Array]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(len(axis) for axis in self.axes)

    @property
    def space(self) -> Space:
        return Space(self.shape, False)

    def places(self) -> Int[Array, "S d"]:
        return self.space.vector(jnp.arange(math.prod(self.shape), dtype=jnp.int32))

    def point(self, place: Array) -> State:
        return jnp.stack([axis[place[i]] for i, axis in enumerate(self.axes)])

    def on_edge(self, place: Array) -> Array:
        return ((place == 0) | (place == np.array(self.shape) - 1)).any(-1)

    def spacings(self) -> Float[Array, " d"]:
        return jnp.stack([(axis[-1] - axis[0]) / (len(axis) - 1) for axis in self.axes])

    def around(self, x: State) -> tuple[Array, Array]:
        """The 2^d nodes around a point, clipped to the box, and their multilinear weights."""
        place = jnp.stack(
            [
                jnp.interp(x[i], axis, jnp.arange(len(axis), dtype=axis.dtype))
                for i, axis in enumerate(self.axes)
            ]
        )
        below = jnp.minimum(place.astype(jnp.int32), np.array(self.shape, np.int32) - 2)
        corners = np.array(list(itertools.product((0, 1), repeat=len(x))), np.int32)
        return self.space.number(below + corners), jnp.where(
            corners, place - below, 1 - (place - below)
        ).prod(1)


def _scaled(
    problem: ControlProblem, box: Box, t: Scalar, x: State, action: Array
) -> tuple[Array, Array]:
    """The drift and the covariance, in units of the spacings."""
    sigma = columns(problem.diffusion(t, x, action), len(x)) / box.spacings()[:, None]
    return problem.drift(t, x, action) / box.spacings(), (sigma[:, None] * sigma).sum(-1)


def jump_rates(
    problem: ControlProblem, box: Box, t: Scalar, place: Array, action: Array
) -> tuple[Array, Array, Array]:
    """Kushner and Dupuis's stencil: the nodes, the rates, and whether it has the right covariance."""
    drift, covariance = _scaled(problem, box, t, box.point(place), action)
    size, own = len(place), jnp.diag(covariance)
    straight = own - jnp.abs(covariance).sum(1) / 2
    # Central differences where they are monotone, and no more added diffusion than that takes.
    base, unit = jnp.maximum(straight, jnp.abs(drift) / 2), np.eye(size, dtype=np.int32)
    moves, rates = [*unit, *-unit], [*(base + drift / 2), *(base - drift / 2)]
    for i, j in itertools.combinations(range(size), 2):
        diagonal = unit[i] + jnp.where(covariance[i, j] < 0, -unit[j], unit[j])
        moves, rates = [*moves, diagonal, -diagonal], [*rates, *[jnp.abs(covariance[i, j]) / 2] * 2]
    nodes = box.space.number(
        jnp.clip(place + jnp.stack(moves), 0, np.array(box.shape, np.int32) - 1)
    )
    return nodes, jnp.stack(rates), (straight >= -1e-5 * own).all()


def paces(problem: ControlProblem, box: Box, t: Scalar, place: Array, action: Array) -> Array:
    """The stencil's total rate, the rates of diffusion and of drift alone, and 1 if it is inconsistent."""
    _, rates, consistent = jump_rates(problem, box, t, place, action)
    drift, covariance = _scaled(problem, box, t, box.point(place), action)
    return jnp.stack(
        [
            rates.sum(),
            jnp.trace(covariance),
            jnp.abs(drift).sum(),
            (~consistent).astype(rates.dtype),
        ]
    )


def stencil(
    problem: ControlProblem, box: Box, dt: Scalar, t: Scalar, place: Array, action: Array
) -> tuple[Array, Array]:
    nodes, rates, _ = jump_rates(problem, box, t, place, action)
    return jnp.append(nodes, box.space.number(place)), jnp.append(rates * dt, 1 - rates.sum() * dt)


def semi_lagrangian(
    problem: ControlProblem, box: Box, dt: Scalar, t: Scalar, place: Array, action: Array
) -> tuple[Array, Array]:
    """Step to 2m points along the columns of σ, and share each among the nodes around it."""
    x = box.point(place)
    spread = jnp.sqrt(problem.noise_size * dt) * columns(problem.diffusion(t, x, action), len(x)).T
    nodes, weights = jax.vmap(box.around)(
        x + problem.drift(t, x, action) * dt + jnp.vstack([spread, -spread])
    )
    return nodes.ravel(), weights.ravel() / len(nodes)


SCHEMES = {"stencil": stencil, "semi_lagrangian": semi_lagrangian}
