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

    def gaps(self, place: Array) -> Float[Array, "2 d"]:
        """The distances to the next node up and down each axis; an edge mirrors its inner one."""
        sides = [
            jnp.pad(jnp.diff(axis), 1, "edge")[place[i] + np.array([1, 0])]
            for i, axis in enumerate(self.axes)
        ]
        return jnp.stack(sides, 1)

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
        weights = jnp.where(corners, place - below, 1 - (place - below)).prod(1)
        return self.space.number(below + corners), weights


def _moments(problem: ControlProblem, t: Scalar, x: State, action: Array) -> tuple[State, Array]:
    sigma = columns(problem.diffusion(t, x, action), len(x))
    return problem.drift(t, x, action), (sigma[:, None] * sigma).sum(-1)


def jump_rates(
    problem: ControlProblem, box: Box, t: Scalar, place: Array, action: Array
) -> tuple[Array, Array, Array]:
    """Kushner and Dupuis's stencil: the nodes, the rates, and whether it has the right covariance."""
    drift, covariance = _moments(problem, t, box.point(place), action)
    up, down = box.gaps(place)
    unit, variance, moves, rates = np.eye(len(place), dtype=np.int32), jnp.diag(covariance), [], []
    # Diagonal jumps make the correlations, and jumps along the axes whatever they leave.
    for i, j in itertools.combinations(range(len(place)), 2):
        diagonal = unit[i] + jnp.where(covariance[i, j] < 0, -unit[j], unit[j])
        there, back = (move * jnp.where(move > 0, up, down) for move in (diagonal, -diagonal))
        rate = covariance[i, j] / (there[i] * there[j] + back[i] * back[j])
        drift, variance = drift - rate * (there + back), variance - rate * (there**2 + back**2)
        moves, rates = [*moves, diagonal, -diagonal], [*rates, rate, rate]
    # Central differences where they are monotone, and no more added diffusion than that takes.
    enough = jnp.maximum(variance, jnp.maximum(drift * up, -drift * down))
    along = [
        (enough + drift * down) / (up * (up + down)),
        (enough - drift * up) / (down * (up + down)),
    ]
    nodes = box.space.number(
        jnp.clip(place + jnp.stack([*unit, *-unit, *moves]), 0, np.array(box.shape, np.int32) - 1)
    )
    return (
        nodes,
        jnp.maximum(jnp.stack([*along[0], *along[1], *rates]), 0),
        (variance >= -1e-4 * jnp.diag(covariance)).all(),
    )


def paces(problem: ControlProblem, box: Box, t: Scalar, place: Array, action: Array) -> Array:
    """The stencil's total rate, the rates of diffusion and of drift alone, and 1 if it is inconsistent."""
    _, rates, consistent = jump_rates(problem, box, t, place, action)
    drift, covariance = _moments(problem, t, box.point(place), action)
    gaps = box.gaps(place).mean(0)
    alone = [(jnp.diag(covariance) / gaps**2).sum(), (jnp.abs(drift) / gaps).sum()]
    return jnp.stack([rates.sum(), *alone, (~consistent).astype(rates.dtype)])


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
