"""Models written as a system equation."""

from collections.abc import Callable
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PyTree

from rlcontrol.core.arrays import (
    as_array,
    as_count,
    as_floats,
    as_indices,
    expect_shape,
    float_dtype,
    is_integer,
    row,
    take,
)
from rlcontrol.core.batching import fold, map_in_chunks
from rlcontrol.core.checks import Fault, checked, enforce
from rlcontrol.core.closures import Closure, as_params, check_arguments, spec
from rlcontrol.core.labels import Labels
from rlcontrol.core.memory import require_memory
from rlcontrol.models.base import AbstractStationaryModel, Outcomes
from rlcontrol.models.equations import Equation, EquationKernel, Space
from rlcontrol.models.kernels import Table
from rlcontrol.models.validation import (
    AT_PAIR,
    MASK_ADVICE,
    PAIR,
    Masks,
    cleaned_rewards,
    normalised,
)


class DynamicsMDP(AbstractStationaryModel):
    """What `from_dynamics` returns. It stores [S, A] mean rewards, and no transitions.

    Example:
        >>> model = rl.problems.perishable_stock(life=2, lead=1)
        >>> model.state_vector(25).tolist(), int(model.state_number([2, 3]))
        ([2, 3], 25)
    """

    stored: EquationKernel
    rewards: Table
    sizes: Table
    allowed: Bool[Array, "S A"]
    terminal: Bool[Array, " S"]
    initial: Float[Array, " S"]
    labels: Labels
    calls_functions: ClassVar[bool] = True

    @property
    def kernel(self) -> EquationKernel:
        return self.stored

    @property
    def num_outcomes(self) -> int:
        return self.stored.most_terms

    def state_vector(self, number: Any) -> Array:
        """The state with this number, or those with an array of numbers."""
        number, count = jnp.asarray(as_indices("number", number)), self.num_states
        outside = ((number < 0) | (number >= count)).ravel()
        fault = Fault(
            outside, f"State {{value}} is outside 0..{count - 1}.", ["entry"], value=number.ravel()
        )
        return enforce(self.stored.equation.space.vector(number), [fault])

    def state_number(self, vector: Any) -> Array:
        """The number of this state, or the numbers of an array of them."""
        return _numbered(self.stored.equation.space, "vector", vector)

    def mean_rewards(self) -> tuple[Table, Table]:
        return self.rewards, self.sizes

    def outcome_rows(self) -> Float[Array, "1 W"] | None:
        chances = self.stored.equation.chances
        return None if isinstance(chances, Closure) else chances[None]

    def row_of(self, state: Array, action: Array) -> tuple[Array]:
        return (jnp.zeros_like(state),)

    def outcome_probabilities(self, state: Array, action: Array) -> Float[Array, " W"]:
        return self.stored.probabilities(state, action)

    def outcome(self, state: Array, action: Array, index: Array) -> tuple[Array, Array]:
        return self.stored.equation.outcome(state, action, index)

    def outcomes(self) -> Outcomes:
        equation = self.stored.equation
        next_states, rewards = equation.over_pairs(
            lambda *pair: equation.over_noise(equation.outcome, *pair), flat=True
        )
        return Outcomes(next_states, equation.over_pairs(self.outcome_probabilities), rewards)


def _numbered(space: Space, name: str, vector: Any) -> Array:
    vector = jnp.asarray(as_indices(name, vector))
    if not space.scalar and vector.shape[-1:] != (len(space.sizes),):
        raise ValueError(
            f"{name} must have {len(space.sizes)} components, got shape {vector.shape}."
        )
    message = f"{name} lies outside the space, whose components have sizes {space.sizes}."
    return enforce(space.number(vector), [Fault(~space.holds(vector).all(), message)])


def from_dynamics(
    step: Callable[..., tuple[Any, Any]],
    *,
    states: int | tuple[int, ...],
    actions: Any,
    noise: Any,
    probabilities: Any,
    params: PyTree = None,
    allowed: Any = None,
    terminal: Any = None,
    initial: Any = None,
    state_labels: Any = None,
    action_labels: Any = None,
) -> DynamicsMDP:
    """A model from its system equation, `step(state, action, w) -> (next_state, reward)`.

    The functions are written in JAX, for one state, action and value of the noise.

    Args:
        states: A count, or a tuple of counts for vector states with `state[i]` in
            `range(states[i])`, numbered in row-major order.
        actions: An array with a row for each action. `step` gets the rows; policies hold their
            numbers. A count n stands for 0..n − 1.
        noise: The same, for the values of w.
        probabilities: An array over `noise`, or a function of `(state, action)` that returns one.
        params: A pytree that every function gets as its last argument. New numbers in it do not
            recompile.
        allowed: A mask [S, A], or a function of `(state, action)`.
        terminal: A mask [S], or a function of `state`.
        initial: As for `MDP`, or a vector state.

    Example:
        >>> def step(stock, order, demand):
        ...     sold = jnp.minimum(stock + order, demand)
        ...     return jnp.minimum(stock + order - sold, 3), 5.0 * sold - 2 * order - stock
        >>> shop = rl.from_dynamics(step, states=4, actions=jnp.arange(3), noise=jnp.arange(3),
        ...                         probabilities=[0.2, 0.3, 0.5])
        >>> rl.solve(shop, rl.Discounted(0.9)).policy.tolist()
        [2, 1, 0, 0]
    """
    space = _space(states)
    params = as_params(params)
    dtype = float_dtype(*jax.tree.leaves((actions, noise, probabilities)), *_typed(params))
    actions, noise = _rows("actions", actions), _rows("noise", noise)
    require_memory(
        space.count * len(actions) * 10 * dtype.itemsize,
        f"The tables for {space.count:,} states and {len(actions):,} actions",
        "Use fewer states or actions.",
    )
    state = spec(jnp.int32) if space.scalar else spec(jnp.int32, len(space.sizes))
    examples = {"state": state, "action": _row_like(actions), "w": _row_like(noise)}

    def traced(name: str, function: Callable, convert: Callable, *arguments: str) -> Closure:
        extra = () if params is None else (params,)
        check_arguments(name, function, *arguments, *["params"] * len(extra))
        return Closure(lambda *x: convert(function(*x, *extra)), *(examples[a] for a in arguments))

    def as_chances(chances: Any) -> Array:
        chances = as_floats("probabilities", chances, dtype)
        expect_shape("probabilities", chances, "one for each row of noise", noise.shape[:1])
        return chances

    equation = Equation(
        traced(
            "step",
            step,
            lambda result: _as_outcome(result, state.shape, dtype),
            "state",
            "action",
            "w",
        ),
        actions,
        noise,
        traced("probabilities", probabilities, as_chances, "state", "action")
        if callable(probabilities)
        else as_chances(probabilities),
        space,
    )
    rules = {}
    if callable(allowed):
        rules["allowed"], allowed = traced("allowed", allowed, _as_truth, "state", "action"), None
    if callable(terminal):
        rules["terminal"], terminal = traced("terminal", terminal, _as_truth, "state"), None
    if (
        initial is not None
        and is_integer(start := as_array("initial", initial))
        and start.shape == state.shape != ()
    ):
        initial = _numbered(space, "initial", start)
    shape = (space.count, len(actions))
    allowed, terminal, initial = (_flat(x, space) for x in (allowed, terminal, initial))
    return _build(
        equation,
        rules,
        Masks.given(shape, dtype, allowed, terminal, initial, state_labels, action_labels),
    )


def _flat(table: Any, space: Space) -> Any:
    """A table with an axis for each component of the state, as one with an axis of states."""
    rank = len(space.sizes)
    if np.shape(table)[:rank] != space.sizes or rank == 1:
        return table
    return as_array("A mask", table).reshape(space.count, *np.shape(table)[rank:])


def _typed(params: PyTree) -> list[Array]:
    return [leaf for leaf in jax.tree.leaves(params) if eqx.is_array(leaf) and not leaf.weak_type]


def _space(states: Any) -> Space:
    scalar = not isinstance(states, tuple | list)
    space = Space(
        tuple(as_count("states", size) for size in ([states] if scalar else states)), scalar
    )
    if not space.sizes or space.count >= 2**31:
        raise ValueError(f"states={states} gives {space.count:,} states; the limit is 2³¹ − 1.")
    return space


def _rows(name: str, rows: Any) -> Array:
    rows = as_array(name, np.arange(as_count(name, rows)) if isinstance(rows, int) else rows)
    if not rows.ndim or not len(rows):
        raise ValueError(
            f"{name} must be an array with a row for each value, such as jnp.arange(5)."
        )
    return as_indices(name, rows) if is_integer(rows) else rows


def _row_like(rows: Array) -> Any:
    return spec(jax.dtypes.canonicalize_dtype(rows.dtype), *rows.shape[1:])


def _as_outcome(result: Any, shape: tuple[int, ...], dtype: np.dtype) -> tuple[Array, Array]:
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise ValueError("step must return a pair: (next_state, reward).")
    next_state, reward = jnp.asarray(result[0]), jnp.asarray(result[1], dtype)
    expect_shape("step's next state", next_state, "shaped like a state", shape)
    expect_shape("step's reward", reward, "one number", ())
    return next_state.astype(jnp.int32) if next_state.dtype == bool else next_state, reward


def _as_truth(result: Any) -> Array:
    result = jnp.asarray(result)
    if result.dtype != bool or result.ndim:
        raise ValueError(
            f"allowed and terminal must return one boolean, got {result.dtype} of shape "
            f"{result.shape}."
        )
    return result


@checked
def _build(
    equation: Equation, rules: dict[str, Closure], masks: Masks
) -> tuple[DynamicsMDP, list[Fault]]:
    """Go through every outcome once, for the mean rewards and for what is wrong."""
    space, count, faults = equation.space, len(equation.noise), []
    shared = None
    if not isinstance(equation.chances, Closure):
        chances, shared = normalised(equation.chances, 1 / count)
        equation = eqx.tree_at(lambda e: e.chances, equation, chances)
        faults += shared.faults("probabilities", [], True)

    def survey(state: Array, action: Array) -> tuple:
        chances, rows = equation.given_probabilities(state, action), None
        if shared is None:
            chances, rows = normalised(chances, 1 / count)

        def term(index: Array) -> tuple:
            (vector, reward), chance = equation.raw(state, action, index), row(chances, index)
            # NaN and the infinities carry through the sum, and are looked for at its end.
            sound = jnp.isfinite(reward)
            paid = chance * jnp.where(sound, reward, 0)
            unsound = jax.lax.stop_gradient(jnp.where(~sound & (chance > 0), reward, 0))
            size = jax.lax.stop_gradient(jnp.abs(paid))
            return paid + unsound, size, ((chance > 0) & ~space.holds(vector)).astype(jnp.int32)

        return *fold(term, count, unroll=1), rows

    mean, sizes, escapes, rows = equation.over_pairs(survey, flat=True)
    closed = jnp.isneginf(mean)
    masks = _with_rules(masks, rules, equation)
    masks, mask_faults = masks.completed(~closed, mean.dtype)
    mean, reward_faults = cleaned_rewards("step's reward", mean, masks.used)
    if rows is not None:
        faults += rows.faults(f"probabilities {AT_PAIR}", PAIR, masks.used, MASK_ADVICE)
        kernel = EquationKernel(rows.terms.max(), equation, jnp.where(rows.valid, rows.sums, 0))
    else:
        kernel = EquationKernel(shared.terms, equation, None)  # type: ignore
    faults += [
        *mask_faults,
        *_escape(kernel, masks.used & (escapes > 0)),
        *reward_faults,
    ]
    return DynamicsMDP(stored=kernel, rewards=mean, sizes=sizes, **masks._asdict()), faults


def _with_rules(masks: Masks, rules: dict[str, Closure], equation: Equation) -> Masks:
    vector, states = equation.space.vector, jnp.arange(equation.space.count, dtype=jnp.int32)
    if "allowed" in rules:
        masks = masks._replace(
            allowed=equation.over_pairs(
                lambda s, a: rules["allowed"](vector(s), take(equation.actions, a))
            )
        )
    if "terminal" in rules:
        masks = masks._replace(
            terminal=map_in_chunks(lambda s: rules["terminal"](vector(s)), states, 1)
        )
    return masks


def _escape(kernel: EquationKernel, escapes: Bool[Array, "S A"]) -> list[Fault]:
    """The fault of the first outcome that leaves the space."""
    equation, space = kernel.equation, kernel.equation.space
    state = escapes.any(1).argmax().astype(jnp.int32)
    action = escapes[state].argmax().astype(jnp.int32)
    vectors = equation.over_noise(equation.raw, state, action)[0]
    index = (~space.holds(vectors) & (kernel.probabilities(state, action) > 0)).argmax()
    shown = {
        "here": space.vector(state),
        "row": equation.actions[action],
        "w": equation.noise[index],
        "there": vectors[index],
    }
    details, texts = {}, {}
    for name, array in shown.items():
        parts = {f"{name}{i}": x for i, x in enumerate(array.ravel()[:12])}
        details |= parts
        texts[name] = ("[{}]" if array.ndim else "{}").format(
            ", ".join(f"{{{key}:.9g}}" for key in parts)
        )
    origin = (
        f"state {{state}} (= {texts['here']}), action {{action}} (= {texts['row']}) and noise "
        f"{{noise}} (= {texts['w']}) give the next state {texts['there']}"
    )
    outside = (
        f"step leads outside the space of states, of size "
        f"{space.sizes[0] if space.scalar else space.sizes}: {origin}. Clip it, enlarge states=, "
        "or forbid the action with allowed=."
    )
    between = (
        f"States are whole numbers, but {origin}. Round it, or split it between two with noise."
    )
    wrong, fraction = escapes[state, action], (vectors[index] % 1 > 0).any()
    details |= {"state": state, "action": action, "noise": index}
    return [Fault(wrong & fraction, between, **details), Fault(wrong, outside, **details)]
