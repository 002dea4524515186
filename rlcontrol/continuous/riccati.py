"""Linear-quadratic problems, and their exact solution."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.experimental.ode import odeint
from jaxtyping import Array, Scalar

from rlcontrol.continuous.problems import ControlProblem, times_noise
from rlcontrol.core.arithmetic import default_tolerance
from rlcontrol.core.arrays import as_floats, expect_shape, float_dtype
from rlcontrol.core.checks import ConvergenceError, Fault, checked

_TIMES = 513


class LinearQuadratic(eqx.Module):
    """A problem with V(t, x) = −xᵀP(t)x − c(t) and best action −L(t)x.

    Attributes:
        value: V at time 0 in `initial`.
        times: Where P (`curvatures`), c (`offsets`) and L (`gains`) are tabulated.

    Example:
        >>> ones = {"B": [[1]], "Q": [[1]], "N": [[1]]}
        >>> lq = rl.continuous.linear_quadratic(A=[[0]], **ones, horizon=9.0, initial=[2.0])
        >>> round(float(lq.value), 3), round(float(lq.policy(0.0, [2.0])[0]), 3)
        (-4.0, -2.0)
    """

    problem: ControlProblem
    value: Scalar
    times: Array
    curvatures: Array
    offsets: Array
    gains: Array

    def _at(self, table: Array, t: Any) -> Array:
        place = jnp.interp(
            t if self.problem.horizon is not None else 0,
            self.times,
            jnp.arange(_TIMES, dtype=table.dtype),
        )
        below = jnp.minimum(place.astype(jnp.int32), _TIMES - 2)
        return table[below] + (place - below) * (table[below + 1] - table[below])

    def policy(self, t: Any, x: Any) -> Array:
        return -times_noise(self._at(self.gains, t), jnp.asarray(x))

    def value_function(self, t: Any, x: Any) -> Scalar:
        x = jnp.asarray(x)
        return -(x * times_noise(self._at(self.curvatures, t), x)).sum() - self._at(self.offsets, t)


def linear_quadratic(
    *,
    A: Any,
    B: Any,
    Q: Any,
    N: Any,
    horizon: Any,
    initial: Any,
    G: Any = None,
    noise: Any = None,
    C: Any = None,
    E: Any = None,
    discount_rate: Any = 0.0,
) -> LinearQuadratic:
    """Build and solve dX = (AX + Ba) dt + Σⱼ (CⱼX + Eⱼa) dWⱼ + noise dW, by the Riccati equation.

    The reward is −xᵀQx − aᵀNa, and the terminal reward −xᵀGx.

    Args:
        noise: [d, m].
        C: [d, d], or [j, d, d] for several Brownian motions.
        E: [d, k] or [j, d, k].
        horizon: A time, or None with a discount rate.

    Example:
        >>> ones = {"B": [[1]], "Q": [[1]], "N": [[1]]}
        >>> lq = rl.continuous.linear_quadratic(A=[[0]], **ones, horizon=1.0, initial=[1.0])
        >>> bool(abs(lq.value + np.tanh(1)) < 1e-5)
        True
    """
    dtype = float_dtype(A, B, Q, N, initial)
    B = as_floats("B", B, dtype)
    if B.ndim != 2:
        raise ValueError(f"B must be [d, k], got shape {B.shape}.")
    d, k = B.shape
    count = max(
        len(x) if x is not None and jnp.ndim(jnp.asarray(x)) == 3 else int(x is not None)
        for x in (C, E)
    )
    width = 1 if noise is None else jnp.asarray(noise).shape[-1:] or (1,)
    shapes = {
        "A": (d, d),
        "Q": (d, d),
        "N": (k, k),
        "G": (d, d),
        "noise": (d, *([1] if width == 1 else width)),
        "C": (count, d, d),
        "E": (count, d, k),
    }
    given, m = (
        {"A": A, "Q": Q, "N": N, "G": G, "noise": noise, "C": C, "E": E},
        {"B": jnp.asarray(B)},
    )
    for name, shape in shapes.items():
        array = (
            jnp.zeros(shape, dtype)
            if given[name] is None
            else jnp.asarray(as_floats(name, given[name], dtype))
        )
        m[name] = array[None] if name in "CE" and array.ndim == 2 else array
        expect_shape(name, m[name], "a matrix that fits B", shape)

    def diffusion(t: Scalar, x: Array, a: Array) -> Array:
        return jnp.hstack([((m["C"] * x).sum(-1) + (m["E"] * a).sum(-1)).T, m["noise"]])

    def form(matrix: Array, x: Array) -> Scalar:
        return (x * times_noise(matrix, x)).sum()

    problem = ControlProblem(
        drift=lambda t, x, a: times_noise(m["A"], x) + times_noise(m["B"], a),
        diffusion=diffusion,
        reward=lambda t, x, a: -form(m["Q"], x) - form(m["N"], a),
        terminal_reward=None if G is None else lambda x: -form(m["G"], x),
        horizon=horizon,
        initial=as_floats("initial", initial, dtype),
        action_size=k,
        discount_rate=discount_rate,
    )
    problem.require_end("linear_quadratic")
    return _solved(problem, m)


@checked
def _solved(problem: ControlProblem, m: dict[str, Array]) -> tuple[LinearQuadratic, list[Fault]]:
    m = m | {name: (m[name] + m[name].T) / 2 for name in "QNG"}

    def parts(p: Array, m: dict[str, Array]) -> tuple[Array, Array]:
        weight = m["N"] + (m["E"].mT @ p @ m["E"]).sum(0)
        return weight, jnp.linalg.solve(weight, m["B"].T @ p + (m["E"].mT @ p @ m["C"]).sum(0))

    def slope(
        state: tuple[Array, Scalar], _: Scalar, m: dict[str, Array], rate: Scalar
    ) -> tuple[Array, Scalar]:
        (p, offset), (weight, gain) = state, parts(state[0], m)
        change = (
            m["A"].T @ p
            + p @ m["A"]
            + (m["C"].mT @ p @ m["C"]).sum(0)
            + m["Q"]
            - gain.T @ weight @ gain
        )
        return (change + change.T) / 2 - rate * p, (
            m["noise"] * (p @ m["noise"])
        ).sum() - rate * offset

    endless = problem.horizon is None
    # Denser near the horizon, where a heavy terminal cost changes fast.
    left = (
        problem.duration()
        * (4 if endless else 1)
        * jnp.linspace(0, 1, _TIMES, dtype=problem.dtype) ** 2
    )
    tolerance = default_tolerance(problem.dtype) / 30
    with jax.default_matmul_precision("highest"):
        first = (m["G"], jnp.zeros((), problem.dtype))
        p, offsets = (
            x[::-1]
            for x in odeint(
                slope,
                first,
                left,
                m,
                problem.discount_rate,
                rtol=tolerance,
                atol=1e-3 * tolerance,
                mxstep=1000,
            )
        )
        weights, gains = jax.vmap(lambda p: parts(p, m))(p)
        value = -problem.initial @ p[0] @ problem.initial - offsets[0]
    sound = jnp.isfinite(value) & (jnp.linalg.eigvalsh(weights) > 0).all()
    sound &= (not endless) | (jnp.abs(p[0] - p[50]).max() <= 1e-4 * jnp.abs(p[0]).max())
    message = (
        "The Riccati equation has no finite solution here: N must be positive definite, and the "
        "system stabilisable."
    )
    return LinearQuadratic(problem, value, left[-1] - left[::-1], p, offsets, gains), [
        Fault(~sound, message, kind=ConvergenceError)
    ]
