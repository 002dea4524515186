"""Learning to control a diffusion from sampled paths: the verbs."""

import math
from collections.abc import Callable
from typing import Any, Unpack

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Scalar

from rlcontrol.continuous import martingales
from rlcontrol.continuous.fits import Fit, fitted
from rlcontrol.continuous.forms import AbstractForm, Form, GivenPolicy, OwnForm
from rlcontrol.continuous.networks import GaussianActor, GibbsActor, NetworkCritic
from rlcontrol.continuous.paths import step_count, steps_within, usual_step
from rlcontrol.continuous.policies import as_policy
from rlcontrol.continuous.problems import ControlProblem, as_candidates, check_kind
from rlcontrol.continuous.regimes import Offline, Online, Replay
from rlcontrol.continuous.sampling import require_room
from rlcontrol.continuous.simulators import Recording, Simulator, require_variety
from rlcontrol.core.arrays import as_count, as_floats, as_key, is_traced
from rlcontrol.core.checks import Fault, enforce, finite, fraction, not_negative, positive
from rlcontrol.core.optimisers import Optimiser, chosen
from rlcontrol.core.training import Loop


class Training(Loop, total=False):
    updates: int
    episodes: int
    steps: int | None
    time_step: Any
    online: bool
    trace_decay: Any
    critic: Form | None
    learning_rate: Any
    optimizer: Any
    paths: int | None


class Improving(Training, total=False):
    actor: Form | None
    actions: Any
    action_scale: Any
    shared_noise: bool


def policy_evaluation(
    problem: ControlProblem | Simulator,
    policy: Callable[[Scalar, Array], Any],
    *,
    key: Array,
    temperature: Any = 0.0,
    **options: Unpack[Training],
) -> Fit:
    """Learn the value function of `policy(t, x)`, which returns an action, a `Gaussian` or a `Gibbs`.

    With `trace_decay=1`, the offline default, this descends the martingale loss; with less, it is
    CTD(λ). The options are those of `actor_critic` that do not concern the actor.

    Example:
        >>> lq = rl.continuous.examples.lq()
        >>> fit = rl.continuous.policy_evaluation(lq.problem, lq.policy, updates=60, key=jax.random.key(0))
        >>> bool(abs(fit.value_function(0.0, [1, 0]) / lq.value - 1) < 0.05)
        True
    """
    check_kind(problem, "policy_evaluation", ControlProblem, Simulator)
    actor = GivenPolicy(None, as_policy(policy, problem))
    if problem.horizon is None and any(jax.tree.leaves(actor.policy.varies_with(0))):
        raise ValueError("Without a horizon, the policy may not depend on t.")
    temperature = not_negative("temperature", temperature, problem.dtype)
    return _learn(problem, actor, None, temperature, key, 1, None, **options)


def actor_critic(
    problem: ControlProblem | Simulator,
    *,
    temperature: Any,
    key: Array,
    **options: Unpack[Improving],
) -> Fit:
    """Learn a randomised policy by its gradient, for the reward plus temperature · entropy.

    Args:
        temperature: The weight of the entropy bonus, in the unit of the reward rate.
        options: Any of these.

            - `updates` (500) rounds of `episodes` (1024) parallel paths.
            - `steps` (50) in a round, or `time_step`. Without a horizon, a round is a piece of the
              run, and takes both: by default, 150 steps of 0.02 / max(β, 1).
            - `online` (False): update after every step, instead of every round.
            - `trace_decay`: the critic's λ per unit of time; 1, or 0.2 without a horizon; 0 online.
            - `actions`: candidates [n, k] for a `Gibbs` policy, instead of a `Gaussian` one.
            - `action_scale` (1): the first policy's standard deviation, a number or [k].
            - `actor`, `critic`: a `Form` in place of the network.
            - `shared_noise` (True): groups of four paths share their noise, and not their actions.
            - `learning_rate` for Adam, or an optax `optimizer`.
            - `paths`: the fresh ones that measure `value`; 64 for each of `episodes`, up to 65,536.
            - `record`, `resume`, `progress` and `checkpoint`: see `rlcontrol.Fit`.

    Example:
        >>> lq = rl.continuous.examples.lq()
        >>> fit = rl.continuous.actor_critic(lq.problem, temperature=0.1, updates=60, key=jax.random.key(0))
        >>> bool(abs(fit.value / -1.95 - 1) < 0.05)
        True
    """
    check_kind(problem, "actor_critic", ControlProblem, Simulator)
    temperature = not_negative("temperature", temperature, problem.dtype)
    return _improve(problem, martingales.PolicyGradient(), temperature, key, None, **options)


def q_learning(
    problem: ControlProblem | Simulator | Recording,
    *,
    temperature: Any,
    key: Array,
    martingale_loss: bool = False,
    **options: Unpack[Improving],
) -> Fit:
    """Learn the value J and the rate of advantage q, whose policy is exp(q / temperature).

    It takes the options of `actor_critic`, and also learns from a `Recording` of another policy.

    Args:
        martingale_loss: Learn q by descent on the martingale loss, instead of from temporal
            differences. That is noisier, and is for offline learning from the policy's own paths.

    Example:
        >>> lq = rl.continuous.examples.lq()
        >>> fit = rl.continuous.q_learning(lq.problem, temperature=0.1, updates=60, key=jax.random.key(0))
        >>> bool(abs(fit.value / -1.95 - 1) < 0.05)
        True
    """
    check_kind(problem, "q_learning", ControlProblem, Simulator, Recording)
    if martingale_loss and (options.get("online") or isinstance(problem, Recording)):
        raise ValueError(
            "martingale_loss needs whole paths of the policy itself: offline, and no Recording."
        )
    if isinstance(problem, Recording):
        problem = require_variety(problem)
    rule = martingales.QMartingale() if martingale_loss else martingales.QErrors()
    temperature = positive("temperature", temperature, problem.dtype)
    return _improve(problem, rule, temperature, key, None, **options)


def select_portfolio(
    problem: ControlProblem | Simulator,
    *,
    target: Any,
    temperature: Any,
    key: Array,
    **options: Unpack[Improving],
) -> Fit:
    """Learn the least variance of final wealth whose mean is `target`, by `q_learning`.

    Wealth is the first entry of the state. The market's terminal reward is replaced by
    (w − target)² − (wealth − w)², and the multiplier w is learned too, so that the target is met:
    see `parameters["multiplier"]`, `terminal_mean` and `terminal_variance`. The options are those of
    `actor_critic`, with 1200 updates by default.

    Example:
        >>> market = rl.continuous.examples.mean_variance().problem
        >>> fit = rl.continuous.select_portfolio(
        ...     market, target=1.1, temperature=0.1, steps=10, key=jax.random.key(0))
        >>> round(float(fit.terminal_mean[0]), 1)
        1.1
    """
    check_kind(problem, "select_portfolio", ControlProblem, Simulator)
    if problem.horizon is None:
        raise ValueError("select_portfolio needs a horizon, at which wealth is judged.")
    temperature = positive("temperature", temperature, problem.dtype)
    target = finite("target", target, problem.dtype)
    options.setdefault("updates", 1200)
    return _improve(problem, martingales.QErrors(), temperature, key, target, **options)


def _improve(
    problem: Any,
    improvement: martingales.AbstractImprovement,
    temperature: Scalar,
    key: Array,
    target: Any,
    *,
    actor: Form | None = None,
    actions: Any = None,
    action_scale: Any = None,
    shared_noise: bool = True,
    **options: Any,
) -> Fit:
    if sum(x is not None for x in (actor, actions, action_scale)) > 1:
        raise ValueError(
            "Pass at most one of actor, actions and action_scale: each sets the policy's form."
        )
    if actor is not None:
        form = OwnForm.of("actor", actor, problem)
    elif actions is not None:
        form = GibbsActor.of(problem, as_candidates(problem, actions))
    else:
        form = GaussianActor.of(problem, _first_spread(problem, action_scale))
    group = 4 if shared_noise and not isinstance(problem, Recording) else 1
    return _learn(problem, form, improvement, temperature, key, group, target, **options)


def _first_spread(problem: Any, scale: Any) -> Array:
    # Inside two bounds, a spread of a half is about uniform.
    boxed = jnp.isfinite(problem.bounds.high - problem.bounds.low)
    if scale is None:
        return jnp.where(boxed, 0.5, 1).astype(problem.dtype)
    scale = as_floats("action_scale", scale, problem.dtype)
    if scale.shape not in ((), boxed.shape):
        raise ValueError(
            f"action_scale must be a number or of shape {boxed.shape}, got {scale.shape}."
        )
    fault = Fault(
        ~((scale > 0) & (scale < np.inf)).all(), "action_scale must be positive and finite."
    )
    return enforce(jnp.broadcast_to(scale, boxed.shape), [fault])


def _learn(
    problem: Any,
    actor: AbstractForm,
    improvement: martingales.AbstractImprovement | None,
    temperature: Scalar,
    key: Array,
    group: int,
    target: Any,
    *,
    updates: int = 500,
    episodes: int = 1024,
    steps: int | None = None,
    time_step: Any = None,
    online: bool = False,
    trace_decay: Any = None,
    critic: Form | None = None,
    learning_rate: Any = None,
    optimizer: Any = None,
    paths: int | None = None,
    **loop: Any,
) -> Fit:
    if online and isinstance(problem, Recording):
        raise ValueError("A Recording is learned from offline.")
    updates, episodes = as_count("updates", updates, 0), as_count("episodes", episodes)
    steps, dt = _grid(problem, steps, time_step)
    require_room(problem, episodes, steps, "Use fewer episodes or steps, and more updates.")
    if trace_decay is None:
        trace_decay = 0 if online else 0.2 if problem.horizon is None else 1
    trace_decay = fraction("trace_decay", trace_decay, problem.dtype)
    form = NetworkCritic.of(problem) if critic is None else OwnForm.of("critic", critic, problem)
    first = {"critic": form.first, "actor": actor.first}
    first |= {"gain": jnp.zeros((), problem.dtype)} if problem.horizon is None else {}
    first |= {} if target is None else {"multiplier": jnp.asarray(target)}
    learner = (Replay if isinstance(problem, Recording) else Online if online else Offline)(
        problem=problem,
        critic=form,
        actor=actor,
        improvement=improvement,
        temperature=temperature,
        trace_decay=trace_decay if is_traced(trace_decay) or trace_decay else None,
        target=target,
        dt=dt,
        first=first,
        optimiser=_optimiser(
            first, optimizer, learning_rate, steps if online else 1, isinstance(problem, Recording)
        ),
        steps=steps,
        episodes=episodes,
        group=math.gcd(group, episodes),
    )
    paths = min(64 * episodes, 2**16) if paths is None else paths
    return fitted(learner, updates, as_key(key), as_count("paths", paths, 2), loop)  # type: ignore


def _optimiser(
    first: Any, optimizer: Any, learning_rate: Any, per_round: int, replay: bool
) -> Optimiser:
    """By default, Adam at a rate that falls slowly: averaging the weights does the rest."""

    def schedule(count: Array) -> Array:
        # Adam's steps have one size, so many noisy ones go as far as one does by their root.
        # From a recording, the weights' jitter would bias the value, so the rate falls faster.
        return 0.03 / (per_round + count / 50) ** (1 if replay else 0.5)

    # Gradients shrink by orders of magnitude at first, so their size is soon forgotten.
    memory = 1 - 0.1 / per_round
    return Optimiser(
        chosen(optimizer, learning_rate, schedule, b1=0.8, b2=memory, eps=1e-15), first
    )


def _grid(problem: Any, steps: Any, time_step: Any) -> tuple[int, Array]:
    """The steps in a round, and their length."""
    if isinstance(problem, Recording):
        length = len(problem.gaps)
        if time_step is not None or (steps is not None and problem.horizon is not None):
            raise ValueError("A Recording has its own time steps.")
        wanted = length if problem.horizon is not None else 50 if steps is None else steps
        return min(as_count("steps", wanted), length), problem.gaps.mean()
    if time_step is not None:
        time_step = positive("time_step", time_step, problem.dtype)
    if problem.horizon is None:
        usual = usual_step(problem)
        if steps is None and time_step is not None:
            steps = max(round(step_count(150 * usual, time_step)), 50)
        dt = jnp.asarray(usual if time_step is None else time_step, problem.dtype)
        return as_count("steps", 150 if steps is None else steps), dt
    if time_step is not None:
        if steps is not None:
            raise ValueError("With a horizon, pass steps or time_step, not both.")
        steps = steps_within(problem.horizon, time_step)
    steps = as_count("steps", 50 if steps is None else steps)
    return steps, jnp.asarray(problem.horizon / steps)
