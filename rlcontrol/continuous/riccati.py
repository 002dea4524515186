"""Linear-quadratic problems, and their exact solution."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Scalar

from rlcontrol.continuous.flows import flow
from rlcontrol.continuous.paths import steps_within
from rlcontrol.continuous.policies import Gaussian
from rlcontrol.continuous.problems import ControlProblem, as_point, check_kind, columns, times_noise
from rlcontrol.continuous.rollouts import discounted_length
from rlcontrol.core.arithmetic import contract
from rlcontrol.core.arrays import as_floats, expect_shape, float_dtype
from rlcontrol.core.checks import ConvergenceError, Fault, checked, not_negative, positive
from rlcontrol.core.labels import summary

_TIMES = 513


class LinearQuadratic(eqx.Module):
    """The exact solution of a linear-quadratic problem. With y = (x, 1), J(t, x) = yᵀP(t)y.

    Attributes:
        value: J at time 0 in `initial`, or the long-run average reward.
        times: Where the arrays below are tabulated.
        forms: P, [n, d + 1, d + 1].
        feedbacks: The mean action is feedback · y; [n, k, d + 1].
        covariances: Of the action, [n, k, k]; zero without a temperature.

    Example:
        >>> ones = {"B": [[1]], "Q": [[1]], "N": [[1]]}
        >>> lq = rl.continuous.linear_quadratic(A=[[0]], **ones, horizon=9.0, initial=[2.0])
        >>> round(float(lq.value), 3), round(float(lq.policy(0.0, [2.0])[0]), 3)
        (-4.0, -2.0)
    """

    problem: ControlProblem
    value: Scalar
    times: Array
    forms: Array
    feedbacks: Array
    covariances: Array

    def _at(self, table: Array, t: Any, x: Any) -> tuple[Array, Array]:
        (t, x), count = as_point(self.problem, t, x), len(self.times)
        t = t if self.problem.horizon is not None else 0
        place = jnp.interp(t, self.times, jnp.arange(count, dtype=table.dtype))
        below = jnp.minimum(place.astype(jnp.int32), count - 2)
        entry = table[below] + (place - below) * (table[below + 1] - table[below])
        return entry, jnp.append(x, 1)

    def policy(self, t: Any, x: Any) -> Array:
        """The best action, or its mean."""
        return times_noise(*self._at(self.feedbacks, t, x))

    def distribution(self, t: Any, x: Any) -> Gaussian:
        """The best randomised policy."""
        return Gaussian(self.policy(t, x), self._at(self.covariances, t, x)[0])

    def value_function(self, t: Any, x: Any) -> Scalar:
        """J(t, x). For a long-run average, it is taken as zero at x = 0."""
        form, y = self._at(self.forms, t, x)
        return (y * times_noise(form, y)).sum()

    def __repr__(self) -> str:
        return summary(self, value=self.value)


class _Coefficients(NamedTuple):
    """Matrices that act on z = (x, 1, a), which has n entries."""

    drift: Float[Array, "d n"]
    columns: Float[Array, "m d n"]
    # Of further noise that depends on nothing.
    covariance: Float[Array, "d d"]
    reward: Float[Array, "n n"]
    terminal: Float[Array, "d+1 d+1"]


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

    The reward is −xᵀQx − aᵀNa, and the terminal reward −xᵀGx. A number is a 1 × 1 matrix.

    Args:
        noise: [d, m].
        C: [d, d], or [j, d, d] for several Brownian motions.
        E: [d, k] or [j, d, k].
        horizon: A time, or None.

    Example:
        >>> ones = {"B": [[1]], "Q": [[1]], "N": [[1]]}
        >>> lq = rl.continuous.linear_quadratic(A=[[0]], **ones, horizon=1.0, initial=[1.0])
        >>> bool(abs(lq.value + np.tanh(1)) < 1e-5)
        True
    """
    dtype = float_dtype(A, B, Q, N, initial)
    given = {"A": A, "B": B, "Q": Q, "N": N, "G": G, "noise": noise, "C": C, "E": E}
    m = {name: jnp.asarray(as_floats(name, x, dtype)) for name, x in given.items() if x is not None}
    m = {name: x if x.ndim else x[None, None] for name, x in m.items()}
    if m["B"].ndim != 2:
        raise ValueError(f"B must be [d, k], got shape {m['B'].shape}.")
    d, k = m["B"].shape
    m |= {name: m[name][None] for name in "CE" if name in m and m[name].ndim == 2}
    count = max((len(m[name]) for name in "CE" if name in m), default=0)
    width = m["noise"].shape[-1] if "noise" in m else 1
    shapes = dict.fromkeys("AQG", (d, d)) | {"N": (k, k), "noise": (d, width)}
    for name, shape in (shapes | {"C": (count, d, d), "E": (count, d, k)}).items():
        expect_shape(
            name, m.setdefault(name, jnp.zeros(shape, dtype)), "a matrix that fits B", shape
        )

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
    zero, block = jnp.zeros((1, 1), dtype), jax.scipy.linalg.block_diag
    matrices = _Coefficients(
        jnp.hstack([m["A"], jnp.zeros((d, 1), dtype), m["B"]]),
        jnp.concatenate([m["C"], jnp.zeros((count, d, 1), dtype), m["E"]], 2),
        contract("im,jm->ij", m["noise"], m["noise"]),
        -block(m["Q"], zero, m["N"]),
        -block(m["G"], zero),
    )
    return _solved(problem, matrices, zero[0, 0], zero[0, 0], steps=None)


def solve_riccati(
    problem: ControlProblem, *, temperature: Any = 0.0, time_step: Any = None
) -> LinearQuadratic:
    """Solve any problem whose drift and diffusion are affine, and whose rewards are quadratic.

    Args:
        temperature: The weight of an entropy bonus, which makes the best policy Gaussian.
        time_step: Solve the problem of Euler steps this long, which is what a learner faces.

    Example:
        >>> exact = rl.continuous.solve_riccati(rl.continuous.examples.lq().problem, temperature=0.1)
        >>> round(float(exact.value), 4), round(float(exact.covariances[0, 0, 0]), 4)
        (-1.9501, 0.0413)
    """
    check_kind(problem, "solve_riccati", ControlProblem)
    if problem.depends_on_time or problem.bounds.given:
        raise ValueError("solve_riccati takes no action_bounds, and nothing that depends on t.")
    dt, steps = jnp.zeros((), problem.dtype), None
    if time_step is not None:
        if problem.step is not None:
            raise ValueError("time_step is for Euler steps, and this problem has its own step=.")
        dt = positive("time_step", time_step, problem.dtype)
        steps = None if problem.horizon is None else steps_within(problem.horizon, dt)
    temperature = not_negative("temperature", temperature, problem.dtype)
    return _solved(problem, _read_off(problem), temperature, dt, steps=steps)


@checked
def _read_off(problem: ControlProblem) -> tuple[_Coefficients, list[Fault]]:
    """The coefficients from derivatives at zero, checked at other points."""
    d, t = len(problem.initial), jnp.zeros((), problem.dtype)
    origin = jnp.zeros(d + 1 + problem.action_size, problem.dtype)
    unit = origin.at[d].set(1)

    def functions(z: Array) -> tuple[Array, ...]:
        x, a = z[:d], z[d + 1 :]
        sigma = columns(problem.diffusion(t, x, a), d).T
        return problem.drift(t, x, a), sigma, problem.reward(t, x, a), problem.terminal_reward(x)

    values, slopes = functions(origin), jax.jacfwd(functions)(origin)
    drift, noise = (slopes[i] + values[i][..., None] * unit for i in (0, 1))
    reward, terminal = (
        jax.hessian(lambda z, i=i: functions(z)[i])(origin) / 2
        + jnp.outer(slopes[i] + values[i] * unit, unit)
        for i in (2, 3)
    )

    def differs(z: Array) -> Array:
        terms = [drift * z, noise * z, *((x * jnp.outer(z, z)).ravel() for x in (reward, terminal))]
        return jnp.array(
            [
                ~(abs(x.sum(-1) - truth) <= 1e-4 * abs(x).sum(-1)).all()
                for x, truth in zip(terms, functions(z), strict=True)
            ]
        )

    points = (
        np.random.default_rng(0).normal(size=(32, len(origin))) * np.logspace(-1, 2, 32)[:, None]
    )
    points = jnp.asarray(points, problem.dtype).at[:, :d].multiply(1 + abs(problem.initial))
    wrong = jax.vmap(differs)(points.at[:, d].set(1)).any(0)
    names = ["drift is not affine", "diffusion is not affine", "reward is not quadratic"]
    faults = [
        Fault(flag, f"This is no linear-quadratic problem: its {name}.")
        for flag, name in zip(wrong, [*names, "terminal_reward is not quadratic"], strict=True)
    ]
    covariance = jnp.zeros((d, d), problem.dtype)
    return _Coefficients(drift, noise, covariance, reward, terminal[: d + 1, : d + 1]), faults


def _backup(
    form: Array, m: _Coefficients, rate: Scalar, temperature: Scalar, dt: Scalar
) -> tuple[Array, Array, Array]:
    """The rate at which P changes going back over a step dt, the feedback, and −∂²H/∂a²."""
    d, size = len(m.drift), len(form)
    inner, pushed = form[:d, :d], jnp.zeros_like(m.reward).at[:size].set(2 * form[:, :d] @ m.drift)
    pushed += dt * m.drift.T @ inner @ m.drift + (m.columns.mT @ inner @ m.columns).sum(0)
    pushed = pushed.at[d, d].add((inner * m.covariance).sum())
    hamiltonian = m.reward + jnp.exp(-rate * dt) * pushed
    hamiltonian = (hamiltonian + hamiltonian.T) / 2
    curvature, cross = -2 * hamiltonian[size:, size:], hamiltonian[size:, :size]
    feedback = jnp.linalg.solve(curvature, 2 * cross)
    change = hamiltonian[:size, :size] + cross.T @ feedback
    # (1 − e^{−β dt}) / dt, which is β at dt = 0.
    change -= rate * discounted_length(rate * dt, 1) * form
    spread = len(curvature) * jnp.log(2 * jnp.pi * jnp.where(temperature > 0, temperature, 1))
    bonus = temperature / 2 * (spread - jnp.linalg.slogdet(curvature)[1])
    return ((change + change.T) / 2).at[d, d].add(bonus), feedback, curvature


@checked
def _solved(
    problem: ControlProblem, m: _Coefficients, temperature: Scalar, dt: Scalar, *, steps: int | None
) -> tuple[LinearQuadratic, list[Fault]]:
    endless, rate, dtype = problem.horizon is None, problem.discount_rate, problem.dtype
    averaged, first = endless & (rate == 0), (m.terminal + m.terminal.T) / 2
    given = (m, rate, temperature, dt)

    def slope(form: Array, given: tuple) -> Array:
        change, rate = _backup(form, *given)[0], given[1]
        # An average reward piles up in the constant, which is left out.
        return change.at[-1, -1].multiply(~(endless & (rate == 0)))

    with jax.default_matmul_precision("highest"):
        if steps is None:
            length = problem.horizon
            if length is None:
                length = 40 / jnp.where(averaged, abs(m.drift).max() / 25, rate)
            # Denser near the horizon, where a heavy terminal cost changes fast.
            left = length * jnp.linspace(0, 1, _TIMES, dtype=dtype) ** 2
            forms, earliest = flow(slope, first, left, given)
            forms = later = forms[::-1]
        else:
            left = dt * jnp.arange(steps + 1, dtype=dtype)
            step = lambda form, _: (form + dt * slope(form, given), form)  # noqa: E731
            earliest, forms = jax.lax.scan(step, first, length=steps, reverse=True)
            forms, later = jnp.vstack([earliest[None], forms]), jnp.vstack([forms, first[None]])
        _, feedbacks, curvatures = jax.vmap(lambda form: _backup(form, *given))(later)
        start = jnp.append(problem.initial, 1)
        value = start @ earliest @ start
        if endless:
            value = jnp.where(averaged, _backup(earliest, *given)[0][-1, -1], value)
    sound = jnp.isfinite(value) & (jnp.linalg.eigvalsh(curvatures) > 0).all()
    if endless:
        sound &= abs(forms[0] - forms[50]).max() <= 1e-4 * abs(forms[0]).max()
    message = (
        "The Riccati equation has no finite solution here: large actions must cost (N positive "
        "definite), and the system be stabilisable. If large states are rewarded, the value can "
        "also become infinite within a long horizon."
    )
    covariances = temperature * jnp.linalg.inv(curvatures)
    found = LinearQuadratic(problem, value, left[-1] - left[::-1], forms, feedbacks, covariances)
    return found, [Fault(~sound, message, kind=ConvergenceError)]
