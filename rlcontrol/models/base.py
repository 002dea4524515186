"""What every model answers."""

import abc
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from rlcontrol.core.arrays import count_up_to, is_traced, take
from rlcontrol.core.labels import Labels, Names
from rlcontrol.models.kernels import AbstractKernel, Table

if TYPE_CHECKING:
    from rlcontrol.models.dense import MDP
    from rlcontrol.models.sparse import SparseMDP

T = TypeVar("T")


class Outcomes(NamedTuple):
    """Every outcome of every pair. A next state may repeat."""

    next_states: Int[Array, "S A K"]
    probabilities: Float[Array, "S A K"]
    rewards: Float[Array, "S A"] | Float[Array, "S A K"]

    def possible_first(self, width: int) -> "Outcomes":
        """`width` outcomes for each pair: the possible ones in order, then some of probability zero."""
        *shape, size = self.probabilities.shape
        if size == 1:
            return self
        counts = jnp.cumsum(self.probabilities > 0, -1, jnp.int32)
        states, actions, ranks = jnp.indices((*shape, width), jnp.int32)
        places = count_up_to(lambda k: take(counts, states, actions, k), ranks, size)
        moved, chances, rewards = (
            take(x, states, actions, places) if x.ndim == 3 else x for x in self
        )
        return Outcomes(moved, jnp.where(ranks < counts[..., -1:], chances, 0), rewards)


class AbstractModel(eqx.Module):
    """States, actions, what follows them and what they pay, at each time."""

    allowed: eqx.AbstractVar[Bool[Array, "S A"]]
    terminal: eqx.AbstractVar[Bool[Array, " S"]]
    initial: eqx.AbstractVar[Float[Array, " S"]]
    labels: eqx.AbstractVar[Labels]
    # Whether users' functions run inside a solver's loop.
    calls_functions: ClassVar[bool] = False

    def __repr__(self) -> str:
        batch = self.terminal.shape[:-1]
        parts = [f"{self.num_states:,} states", f"{self.num_actions:,} actions", str(self.dtype)]
        parts += [f"{self.horizon:,} steps"] if self.horizon else []
        return f"{type(self).__name__}({', '.join(parts + [f'batch {batch}'] * bool(batch))})"

    @property
    def state_labels(self) -> Names:
        return self.labels.states

    @property
    def action_labels(self) -> Names:
        return self.labels.actions

    @property
    def num_states(self) -> int:
        return self.allowed.shape[-2]

    @property
    def num_actions(self) -> int:
        return self.allowed.shape[-1]

    @property
    def dtype(self) -> np.dtype:
        return self.initial.dtype

    @property
    @abc.abstractmethod
    def horizon(self) -> int | None:
        """The number of steps that the model covers; None if it is the same at all times."""

    @abc.abstractmethod
    def at(self, t: Any) -> "AbstractStationaryModel":
        """The model of step `t`."""

    @abc.abstractmethod
    def allowed_over_time(self) -> Bool[Array, "*T S A"]:
        """The mask, with a time axis if it varies."""

    @abc.abstractmethod
    def to_dense(self) -> "AbstractModel":
        """The same problem with its probabilities in an [S, A, S] array."""


class AbstractStationaryModel(AbstractModel):
    """A model that is the same at every step. Each pair has K outcomes.

    The methods may return anything finite for forbidden pairs and terminal states: their callers
    apply `allowed` and `terminal`.
    """

    # Whether outcome k is always the move to state k.
    lists_states: ClassVar[bool] = False

    @property
    def horizon(self) -> None:
        return None

    def at(self, t: Any) -> "AbstractStationaryModel":
        return self

    def allowed_over_time(self) -> Bool[Array, "S A"]:
        return self.allowed

    @property
    @abc.abstractmethod
    def kernel(self) -> AbstractKernel:
        """The probabilities, as planners use them."""

    @abc.abstractmethod
    def mean_rewards(self) -> tuple[Table, Table | None]:
        """E r, and E |r| if the mean had to be computed, which bounds its rounding error."""

    @abc.abstractmethod
    def outcome_rows(self) -> Float[Array, "*rows K"] | None:
        """The distinct rows of probabilities, if they are stored."""

    def row_of(self, state: Array, action: Array) -> tuple[Array, ...]:
        """Where a pair's row stands in `outcome_rows`."""
        return state, action

    def outcome_probabilities(self, state: Array, action: Array) -> Float[Array, " K"]:
        rows = self.outcome_rows()
        assert rows is not None
        return rows[self.row_of(state, action)]

    @abc.abstractmethod
    def outcome(self, state: Array, action: Array, index: Array) -> tuple[Array, Array]:
        """The next state and the reward of one outcome."""

    @property
    @abc.abstractmethod
    def num_outcomes(self) -> int:
        """K."""

    @abc.abstractmethod
    def outcomes(self) -> Outcomes:
        """All of them at once; the caller checks that S · A · K numbers fit."""

    def stages(self) -> list[Outcomes]:
        """The outcomes; or, to take less room, those into middle nodes and those out of them."""
        return [self.outcomes()]

    def to_dense(self) -> "MDP":
        """The same problem as an `MDP`. Outcomes with one next state get their mean reward."""
        from rlcontrol.models.conversions import to_dense

        return to_dense(self)

    def to_sparse(self) -> "SparseMDP":
        """The same problem as a `SparseMDP`."""
        from rlcontrol.models.conversions import to_sparse

        return to_sparse(self)


def check_model(model: Any) -> None:
    """Refuse what is not one model."""
    if hasattr(model, "reset"):
        raise ValueError(
            "This verb needs a model. For a Simulator, use estimate_model; for a Gymnasium "
            "environment, from_gymnasium."
        )
    if hasattr(model, "action_size") or hasattr(model, "driver"):
        raise ValueError(
            "This problem is in continuous time. Its verbs are in rlcontrol.continuous."
        )
    if not isinstance(model, AbstractModel):
        raise ValueError(
            f"model must be one such as MDP(transitions, rewards), got {type(model).__name__}. "
            f"For a list of models, use jax.vmap over stack(models), or TimeVarying."
        )
    if model.terminal.ndim != 1:
        raise ValueError(
            f"This is a batch of models, of shape {model.terminal.shape[:-1]}. A verb takes one: "
            f"write jax.vmap(lambda model: solve(model, objective))(batch)."
        )


def check_horizon(model: AbstractModel, horizon: int | None) -> None:
    if model.horizon is not None and horizon != model.horizon:
        given = "has no horizon" if horizon is None else f"has horizon {horizon}"
        raise ValueError(
            f"The model varies over a horizon of {model.horizon} steps, but the objective {given}. "
            f"Use FiniteHorizon({model.horizon})."
        )


def stack(items: Sequence[T]) -> T:
    """Make a batch for `jax.vmap` from models, or objectives, of one form and size.

    Example:
        >>> shops = rl.stack([rl.problems.bike_stock(5, price=p) for p in (8.0, 9.0)])
        >>> jax.vmap(lambda shop: rl.solve(shop, rl.Discounted(0.9)))(shops).values.shape
        (2, 6)
    """
    items = list(items)
    if not items:
        raise ValueError("stack needs at least one model.")
    first, structure = jax.tree.flatten_with_path(items[0])
    for index, item in enumerate(items):
        leaves, other = jax.tree.flatten(item)
        if other != structure:
            raise ValueError(
                f"Item {index} (a {type(item).__name__}) differs from item 0 (a "
                f"{type(items[0]).__name__}) in more than its numbers, so they cannot be stacked."
            )
        for (path, expected), leaf in zip(first, leaves, strict=True):
            if np.shape(leaf) != np.shape(expected):
                raise ValueError(
                    f"Item {index} has {jax.tree_util.keystr(path)[1:]} of shape {np.shape(leaf)}, "
                    f"and item 0 of shape {np.shape(expected)}. A stack needs equal shapes."
                )
    return jax.tree.map(_stack_leaves, *items)


def _stack_leaves(*leaves: Any) -> Any:
    if is_traced(leaves):
        return jnp.stack(leaves)
    # On the host, since XLA takes seconds to compile a concatenation of thousands.
    stacked = np.stack(leaves)
    return jax.device_put(stacked) if isinstance(leaves[0], jax.Array) else stacked
