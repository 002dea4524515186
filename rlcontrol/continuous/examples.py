"""Problems whose true answers are known. Each has `problem`, `value` and, if controlled, `policy`."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Scalar

from rlcontrol.continuous.problems import ControlProblem, SemilinearPDE
from rlcontrol.continuous.riccati import LinearQuadratic, linear_quadratic
from rlcontrol.core.arrays import as_count

__all__ = [
    "Known",
    "allen_cahn",
    "cosine",
    "default_risk",
    "ergodic_lq",
    "execution",
    "hjb",
    "lq",
    "mean_variance",
    "merton",
]


class Known(NamedTuple):
    """A problem, its value at time 0 in `initial`, and its best `policy(t, x)`.

    Example:
        >>> rl.continuous.examples.merton().problem
        ControlProblem(d=1, k=1, float32, horizon=1, discount_rate=0)
    """

    problem: Any
    value: Any
    policy: Callable[[Any, Any], Array] | None = None


def lq(copies: int = 1, *, additive: bool = False) -> LinearQuadratic:
    """Independent copies of a damped oscillator, each with two states and one action.

    Args:
        additive: Correlated noise of a fixed size, instead of noise that grows with the state and
            the action. It suits the grid's stencil.

    Example:
        >>> round(float(rl.continuous.examples.lq().value), 4)
        -1.8827
    """
    eye = np.eye(as_count("copies", copies))

    def each(block: Any) -> list:
        return [np.kron(np.diag(row), block).tolist() for row in eye]

    def every(block: Any) -> list:
        return np.kron(eye, block).tolist()

    noise = {"noise": every([[0.6, 0], [0.2, 0.6]])}
    if not additive:
        noise = {
            "noise": every(0.3 * np.eye(2)),
            "C": each(0.2 * np.eye(2)),
            "E": each([[0], [0.5]]),
        }
    costs = {"Q": every(np.eye(2)), "G": every(np.eye(2)), "N": eye.tolist()}
    return linear_quadratic(
        A=every([[0, 1], [-1, -0.5]]),
        B=every([[0], [1]]),
        horizon=1.0,
        initial=[1.0, 0.0] * copies,
        **costs,
        **noise,
    )


def ergodic_lq(discount_rate: float = 0.0) -> Known:
    """dX = −X dt + a dW with reward −(x² + xa + a² + x + 2a), for ever; after Jia and Zhou.

    Without a discount rate, the value is the long-run average.

    Example:
        >>> round(rl.continuous.examples.ergodic_lq().value, 6)
        0.708497
    """
    problem = ControlProblem(
        drift=lambda t, x, a: -x,
        diffusion=lambda t, x, a: a,
        reward=lambda t, x, a: -(x**2 + x * a + a**2 + x + 2 * a),
        horizon=None,
        discount_rate=discount_rate,
        initial=[0.0],
        action_size=1,
    )
    decay = 2 + discount_rate
    weight = (decay + 1 + math.sqrt((decay + 1) ** 2 - decay)) / decay
    return Known(
        problem, 2 / weight / (discount_rate or 1), lambda t, x: -(jnp.asarray(x) + 2) / weight
    )


def merton(
    *,
    rate: Any = 0.02,
    growth: Any = 0.08,
    volatility: Any = 0.2,
    aversion: Any = 2.0,
    horizon: Any = 1.0,
) -> Known:
    """Merton's portfolio: the share of wealth to keep in a risky asset, under power utility.

    Example:
        >>> round(float(rl.continuous.examples.merton().value), 5)
        -0.95839
    """

    def mean(a: Array) -> Array:
        return rate + a * (growth - rate)

    problem = ControlProblem(
        drift=lambda t, x, a: x * mean(a),
        diffusion=lambda t, x, a: x * a * volatility,
        step=lambda t, x, a, dt, dw: (
            x * jnp.exp((mean(a) - (a * volatility) ** 2 / 2) * dt + a * volatility * dw)
        ),
        terminal_reward=lambda x: x ** (1 - aversion) / (1 - aversion),
        horizon=horizon,
        initial=[1.0],
        action_size=1,
    )
    share = (growth - rate) / (aversion * volatility**2)
    value = jnp.exp((1 - aversion) * (rate + share * (growth - rate) / 2) * horizon) / (
        1 - aversion
    )
    return Known(problem, value, lambda t, x: jnp.full(1, share))


def mean_variance(
    *, target: Any = 1.4, premium: Any = 0.08, volatility: Any = 0.2, horizon: Any = 1.0
) -> Known:
    """The least variance of final wealth whose mean is `target`; the action is the sum invested.

    The terminal reward is (w − target)² − (x − w)², with the multiplier w that meets the target.
    The value is minus that variance.

    Example:
        >>> round(float(rl.continuous.examples.mean_variance().value), 4)
        -0.9221
    """
    excess = jnp.expm1((premium / volatility) ** 2 * horizon)
    multiplier = target + (target - 1) / excess
    problem = ControlProblem(
        drift=lambda t, x, a: a * premium,
        diffusion=lambda t, x, a: a * volatility,
        terminal_reward=lambda x: (multiplier - target) ** 2 - (x - multiplier) ** 2,
        horizon=horizon,
        initial=[1.0],
        action_size=1,
    )
    return Known(
        problem,
        -((target - 1) ** 2) / excess,
        lambda t, x: premium / volatility**2 * (multiplier - jnp.asarray(x)),
    )


def execution(
    *,
    impact: Any = 0.1,
    urgency: Any = 0.4,
    penalty: Any = 10.0,
    volatility: Any = 0.2,
    horizon: Any = 1.0,
) -> Known:
    """Almgren and Chriss's sale of one unit. The state is (inventory, price); the action, the speed.

    Example:
        >>> round(float(rl.continuous.examples.execution().value), 4)
        0.7928
    """
    problem = ControlProblem(
        drift=lambda t, x, a: jnp.array([-a[0], 0]),
        diffusion=lambda t, x, a: jnp.array([[0], [volatility]]),
        reward=lambda t, x, a: a[0] * x[1] - impact * a[0] ** 2 - urgency * x[0] ** 2,
        terminal_reward=lambda x: x[0] * x[1] - penalty * x[0] ** 2,
        horizon=horizon,
        initial=[1.0, 1.0],
        action_size=1,
    )

    def cost(t: Any) -> Scalar:
        steady = jnp.sqrt(urgency * impact)
        tanh = jnp.tanh(steady / impact * (horizon - t))
        return steady * (penalty + steady * tanh) / (steady + penalty * tanh)

    return Known(problem, 1 - cost(0.0), lambda t, x: cost(t) * jnp.asarray(x)[:1] / impact)


def _on_brownian_motion(
    dimension: int, horizon: float, driver: Callable, terminal: Callable
) -> SemilinearPDE:
    initial = [0.0] * as_count("dimension", dimension)
    return SemilinearPDE(
        drift=lambda t, x: 0,
        diffusion=lambda t, x: 2**0.5,
        driver=driver,
        terminal=terminal,
        horizon=horizon,
        initial=initial,
    )


def hjb(dimension: int = 100, *, as_control: bool = False) -> Known:
    """∂u/∂t + Δu − |∇u|² = 0 with u(1, x) = log((1 + |x|²) / 2), at x = 0.

    Args:
        as_control: Return the control problem whose value is −u. Its maximiser is a = ∇V.

    Example:
        >>> round(rl.continuous.examples.hjb().value, 6)
        4.590162
    """
    from scipy.stats import chi2

    def cost(x: Array) -> Scalar:
        return jnp.log((1 + (x**2).sum()) / 2)

    pde = _on_brownian_motion(dimension, 1.0, lambda t, x, y, z: -(z**2).sum() / 2, cost)
    value = -math.log(chi2(dimension).expect(lambda square: 2 / (1 + 2 * square)))
    if not as_control:
        return Known(pde, value)
    problem = ControlProblem(
        drift=lambda t, x, a: 2 * a,
        diffusion=lambda t, x, a: 2**0.5,
        reward=lambda t, x, a: -(a**2).sum(),
        terminal_reward=lambda x: -cost(x),
        horizon=1.0,
        initial=pde.initial,
        action_size=dimension,
    )
    return Known(problem, -value)


def allen_cahn() -> Known:
    """∂u/∂t + Δu + u − u³ = 0 in 100 dimensions. The value comes from its radial equation.

    Example:
        >>> rl.continuous.examples.allen_cahn().value
        0.0527814
    """
    return Known(
        _on_brownian_motion(
            100, 0.3, lambda t, x, y, z: y - y**3, lambda x: 1 / (2 + 0.4 * (x**2).sum())
        ),
        0.0527814,
    )


def default_risk() -> Known:
    """A claim on the worst of 100 assets, whose issuer may default. The value is a published estimate.

    Example:
        >>> rl.continuous.examples.default_risk().value
        57.3
    """
    pde = SemilinearPDE(
        drift=lambda t, x: 0.02 * x,
        diffusion=lambda t, x: 0.2 * x,
        step=lambda t, x, dt, dw: x * jnp.exp(0.2 * dw),
        driver=lambda t, x, y, z: -(jnp.clip(0.2 - 0.009 * (y - 50), 0.02, 0.2) / 3 + 0.02) * y,
        terminal=jnp.min,
        horizon=1.0,
        initial=[100.0] * 100,
    )
    return Known(pde, 57.3)


def cosine(dimension: int = 10, *, horizon: float = 1.0) -> Known:
    """Huré, Pham and Warin's equation, whose solution is e^{(T − t)/2} cos Σx.

    Example:
        >>> round(rl.continuous.examples.cosine(1, horizon=2.0).value, 6)
        1.468694
    """
    size = as_count("dimension", dimension)

    def driver(t: Scalar, x: Array, y: Scalar, z: Array) -> Scalar:
        cos, sin, growth = jnp.cos(x.sum()), jnp.sin(x.sum()), jnp.exp((horizon - t) / 2)
        return (
            (cos + 0.2 * sin) * growth
            - (growth**2 * sin * cos) ** 2 / 2
            + (y * z.sum()) ** 2 / (2 * size)
        )

    pde = SemilinearPDE(
        drift=lambda t, x: 0.2 / size,
        diffusion=lambda t, x: size**-0.5,
        driver=driver,
        terminal=lambda x: jnp.cos(x.sum()),
        horizon=horizon,
        initial=[1.0] * size,
    )
    return Known(pde, math.exp(horizon / 2) * math.cos(size))
