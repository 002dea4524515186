"""An optax optimiser as a pytree, so that its settings can be swept without recompiling."""

from typing import Any

import equinox as eqx
import jax
import optax
from jaxtyping import PyTree

from rlcontrol.core.checks import positive
from rlcontrol.core.closures import Closure


class Optimiser(eqx.Module):
    first: PyTree
    change: Closure

    def __init__(self, transformation: Any, parameters: PyTree) -> None:
        if not hasattr(transformation, "init") or not hasattr(transformation, "update"):
            raise ValueError(
                "optimizer must be one of optax's, such as optax.adam(0.01), got "
                f"{transformation!r}."
            )
        self.first = transformation.init(parameters)

        def update(gradient: PyTree, state: PyTree, parameters: PyTree) -> tuple[PyTree, PyTree]:
            changes, later = transformation.update(gradient, state, parameters)
            later = jax.tree.map(lambda new, old: new.astype(old.dtype), later, state)
            return jax.tree.map(lambda x, p: x.astype(p.dtype), changes, parameters), later

        self.change = Closure(update, parameters, self.first, parameters)

    def step(self, gradient: PyTree, state: PyTree, parameters: PyTree) -> tuple[PyTree, PyTree]:
        """The parameters after a step down the gradient, and the optimiser's state."""
        changes, state = self.change(gradient, state, parameters)
        return optax.apply_updates(parameters, changes), state


def chosen(optimizer: Any, learning_rate: Any, default: Any, **options: Any) -> Any:
    """The user's optimiser, or Adam at the user's rate, or at the default one."""
    if optimizer is not None and learning_rate is not None:
        raise ValueError(
            "Pass learning_rate or optimizer, not both: an optimiser has its own rate."
        )
    if learning_rate is not None and not callable(learning_rate):
        learning_rate = jax.numpy.asarray(positive("learning_rate", learning_rate))
    if optimizer is not None:
        return optimizer
    rate: Any = default if learning_rate is None else learning_rate
    return optax.adam(rate, **options)
