"""The checks that all forms of model share: probabilities, rewards, masks and the start."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from rlcontrol.core.arithmetic import reduce_together, unit_roundoff
from rlcontrol.core.arrays import as_array, as_floats, as_indices, expect_shape, is_integer
from rlcontrol.core.checks import Fault
from rlcontrol.core.labels import Labels

ROW_TOLERANCE = 1e-4
PAIR = ("state", "action")
AT_PAIR = "at state {state}, action {action}"
MASK_ADVICE = (
    " If the action is impossible, say so with allowed=; if the run ends there, with terminal=."
)


class Rows(NamedTuple):
    """What was found in rows of probabilities."""

    sums: Array
    least: Array
    negative: Array
    valid: Array
    # The most entries above zero in a valid row.
    terms: Array

    def faults(self, name: str, axes: Sequence[str], used: Any, advice: str = "") -> list[Fault]:
        """What is wrong with the rows that are `used`. `name` may refer to the axes."""
        bad = used & ~self.valid
        return [
            Fault(bad & jnp.isnan(self.sums), f"{name}: a probability is NaN or infinite.", axes),
            Fault(
                bad & self.negative,
                f"{name}: a probability is negative, {{value:.6g}}.",
                axes,
                value=self.least,
            ),
            Fault(
                bad & (self.sums == 0), f"{name}: the probabilities sum to 0, not 1.{advice}", axes
            ),
            Fault(
                bad,
                f"{name}: the probabilities sum to {{value:.6g}}, not 1. Only a miss of up to "
                f"{ROW_TOLERANCE} is taken for rounding; look for mass lost or counted twice.",
                axes,
                value=self.sums,
            ),
        ]


@jax.custom_jvp
def _survey(rows: Float[Array, "*rows K"]) -> tuple[Array, Array, Array]:
    """Each row's sum (to one rounding, however long it is), least entry and count above zero."""
    grid = 0.25 / unit_roundoff(rows.dtype)
    # Multiples of 1 / grid add exactly in any order, and the remainders are tiny.
    coarse = jnp.round(rows * grid) / grid
    whole, rest, least, counts = reduce_together(
        (coarse, jnp.add, 0),
        (rows - coarse, jnp.add, 0),
        (rows, jnp.minimum, jnp.inf),
        ((rows > 0).astype(rows.dtype), jnp.add, 0),
    )
    return whole + rest, least, counts


@_survey.defjvp
def _(primals: tuple[Array], changes: tuple[Array]) -> tuple:
    found = _survey(*primals)
    return found, (changes[0].sum(-1), jnp.zeros_like(found[1]), jnp.zeros_like(found[2]))


def normalised(
    rows: Float[Array, "*rows K"], fallback: Any, ignored: Any = False
) -> tuple[Array, Rows]:
    """Divide each row by its sum; `fallback` replaces those that are invalid or `ignored`."""
    # 1 − Σ of the others can come out a rounding below zero.
    slack = 2 * float(jnp.finfo(rows.dtype).eps)
    rows = jnp.where((rows < 0) & (rows >= -slack), 0, rows)
    sums, least, counts = _survey(rows)
    negative = least < 0
    valid = (jnp.abs(sums - 1) <= ROW_TOLERANCE) & ~negative
    kept = valid & ~jnp.asarray(ignored)
    # Both sides of the division are masked, or a NaN in an ignored row would reach gradients.
    result = jnp.where(kept[..., None], rows, fallback) / jnp.where(kept, sums, 1)[..., None]
    terms = jnp.max(jnp.where(kept, counts.astype(jnp.int32), 1), initial=1)
    return result, Rows(sums, least, negative, valid, terms)


class Masks(NamedTuple):
    """A model's `allowed`, `terminal` and `initial`, or None where they were not given."""

    allowed: Any
    terminal: Any
    initial: Any
    labels: Labels

    @classmethod
    def given(
        cls,
        shape: tuple[int, ...],
        dtype: Any,
        allowed: Any,
        terminal: Any,
        initial: Any,
        state_labels: Any,
        action_labels: Any,
    ) -> "Masks":
        """Check the dtypes and shapes for a model of `shape` = (S, A)."""
        return cls(
            _as_mask("allowed", allowed, "[state, action]", shape),
            _as_mask("terminal", terminal, "[state]", shape[:1]),
            _as_initial(initial, shape[0], dtype),
            Labels.given(state_labels, action_labels, shape),
        )

    def ends(self, num_states: int) -> Bool[Array, " S"]:
        return jnp.zeros(num_states, bool) if self.terminal is None else self.terminal

    def completed(self, open_pairs: Bool[Array, "S A"], dtype: Any) -> tuple["Masks", list[Fault]]:
        """Fill in the defaults. `open_pairs` is False where the rewards forbid a pair."""
        terminal = self.ends(len(open_pairs))
        allowed = open_pairs | terminal[:, None]
        if self.allowed is not None:
            allowed &= self.allowed
        stuck = ~allowed.any(-1)
        message = (
            "state {state} has no allowed action: each is masked or has reward -inf. "
            "If the run ends there, say so with terminal=."
        )
        initial, faults = _start_distribution(self.initial, terminal, dtype)
        masks = Masks(allowed | stuck[:, None], terminal, initial, self.labels)
        return masks, [Fault(stuck & ~terminal, message, ["state"]), *faults]

    @property
    def used(self) -> Bool[Array, "S A"]:
        """The pairs whose numbers count."""
        return self.allowed & ~self.terminal[:, None]


def _as_mask(name: str, mask: Any, axes: str, shape: tuple[int, ...]) -> Any:
    if mask is None:
        return None
    mask = as_array(name, mask)
    if mask.dtype != bool:
        raise ValueError(
            f"{name} must be a boolean mask {axes}, here {shape}, got {mask.dtype} of shape "
            f"{mask.shape}. It does not take a list of indices; for 0s and 1s, use .astype(bool)."
        )
    expect_shape(name, mask, axes, shape)
    return mask


def _as_initial(initial: Any, num_states: int, dtype: Any) -> Any:
    if initial is None:
        return None
    initial = as_array("initial", initial)
    if is_integer(initial) and initial.ndim == 0:
        return as_indices("initial", initial)
    if not jnp.issubdtype(initial.dtype, jnp.floating) or initial.shape != (num_states,):
        raise ValueError(
            f"initial must be one integer state or {num_states} float probabilities, got "
            f"{initial.dtype} of shape {initial.shape}."
        )
    return as_floats("initial", initial, dtype)


def _start_distribution(initial: Any, terminal: Array, dtype: Any) -> tuple[Array, list[Fault]]:
    states = len(terminal)
    if initial is None:
        live = ~terminal | terminal.all()
        return live.astype(dtype) / live.sum().astype(dtype), []
    if is_integer(initial):
        message = f"initial is state {{value}}, outside 0..{states - 1}."
        fault = Fault((initial < 0) | (initial >= states), message, value=initial)
        return (jnp.arange(states) == initial).astype(dtype), [fault]
    initial, rows = normalised(initial, 1 / states)
    return initial, rows.faults("initial", [], True)


def ruled_out(rewards: Array, probabilities: Array, rows: Rows) -> Array:
    """The pairs that a reward of -inf forbids; one on an impossible outcome does not."""
    if rewards.ndim < probabilities.ndim:
        return jnp.isneginf(rewards)
    return (jnp.isneginf(rewards) & ((probabilities > 0) | ~rows.valid[..., None])).any(-1)


def cleaned_rewards(
    name: str, rewards: Array, used: Array, axes: Sequence[str] = PAIR
) -> tuple[Array, list[Fault]]:
    """Rewards with zero in every slot that does not count. They may have an axis of outcomes."""
    outcomes = tuple(range(used.ndim, rewards.ndim))
    place = ", ".join(f"{axis} {{{axis}}}" for axis in axes)
    faults = [
        Fault(used & jnp.isnan(rewards).any(outcomes), f"{name} holds NaN at {place}.", axes),
        Fault(
            used & jnp.isposinf(rewards).any(outcomes),
            f"{name} holds +inf at {place}, or a number too large for {rewards.dtype}. "
            f"Only -inf has a meaning: it forbids the action.",
            axes,
        ),
    ]
    return jnp.where(jnp.expand_dims(used, outcomes) & jnp.isfinite(rewards), rewards, 0), faults
