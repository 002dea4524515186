"""The functions that the learners adjust, and the user's own parametric forms of them."""

import abc
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree, Scalar

from rlcontrol.continuous.policies import AbstractLaw, Sure, as_law
from rlcontrol.continuous.problems import AbstractControl, State, shaped
from rlcontrol.continuous.rollouts import States
from rlcontrol.core.closures import Closure, check_arguments, spec


class Form(NamedTuple):
    """A parametric form `function(parameters, t, x)`, with the parameters to start from.

    The parameters are any pytree, an equinox module included; its floats are learned. As a critic,
    the function returns one number; as an actor, a `Gaussian` or a `Gibbs`.

    Example:
        >>> linear = rl.continuous.Form(
        ...     lambda p, t, x: rl.continuous.Gaussian(p[0] * x + p[1], jnp.exp(p[2])), jnp.zeros(3))
        >>> linear.function(linear.parameters, 0.0, jnp.ones(1)).covariance.tolist()
        [[1.0]]
    """

    function: Callable[[Any, Scalar, State], Any]
    parameters: PyTree


class AbstractForm(eqx.Module):
    first: PyTree
    # A built-in form works on `Scales`. As a critic, it leaves the value's level to the learner.
    built_in: ClassVar[bool] = False

    @abc.abstractmethod
    def __call__(self, weights: PyTree, scales: Any, t: Scalar, states: States) -> Any:
        """The result in each state."""

    def whitened(self, gradient: PyTree, scales: Any) -> PyTree:
        """A gradient, in the coordinates that the optimiser works in."""
        return gradient

    def step(self, change: PyTree, direction: PyTree, scales: Any) -> PyTree:
        """What to add to the weights, given the optimiser's change for a direction of ascent."""
        return change

    def finished(
        self, change: dict[str, Any], scales: Any, times: Array, states: Array, misses: Array
    ) -> dict[str, Any]:
        """For a critic, what replaces its entries among the changes to all parameters."""
        return {}

    def carried(self, weights: PyTree, old: Any, new: Any) -> PyTree:
        """The weights of the same function under new scales."""
        return weights

    def shown(self, weights: PyTree) -> PyTree:
        """The weights as the user knows them."""
        return weights


class OwnForm(AbstractForm):
    function: Closure
    fixed: PyTree
    rest: Any = eqx.field(static=True)

    @classmethod
    def of(cls, name: str, form: Any, problem: AbstractControl) -> "OwnForm":
        if not isinstance(form, tuple) or len(form) != 2:
            raise ValueError(f"{name} must be a Form(function, parameters), got {form!r}.")
        (function, parameters), dtype = form, problem.dtype
        check_arguments(name, function, "parameters", "t", "x")
        weights, others = eqx.partition(
            parameters, lambda x: isinstance(x, float) or eqx.is_inexact_array(x)
        )
        if not jax.tree.leaves(weights):
            raise ValueError(f"The {name}'s parameters hold no floats to learn; write 0.0, not 0.")
        weights = jax.tree.map(lambda x: jnp.asarray(x, dtype), weights)
        fixed, rest = eqx.partition(others, eqx.is_array)

        def one(weights: PyTree, t: Scalar, x: State) -> Any:
            result = function(eqx.combine(weights, others), t, x)
            if name == "critic":
                return shaped(name, result, (), dtype)
            law = as_law(name, result, problem)
            if isinstance(law, Sure):
                raise ValueError("actor must return a Gaussian or a Gibbs, so that it explores.")
            return law

        closure = Closure(one, weights, spec(dtype), spec(dtype, len(problem.initial)))
        if problem.horizon is None and any(jax.tree.leaves(closure.varies_with(-2))):
            raise ValueError(f"Without a horizon, the {name} may not depend on t.")
        leaves, structure = jax.tree.flatten(rest)
        return cls(weights, closure, fixed, (tuple(leaves), structure))

    def __call__(self, weights: PyTree, scales: Any, t: Scalar, states: States) -> Any:
        return jax.vmap(lambda x: self.function(weights, t, x))(states)

    def shown(self, weights: PyTree) -> PyTree:
        return eqx.combine(weights, self.fixed, jax.tree.unflatten(self.rest[1], self.rest[0]))


class GivenPolicy(AbstractForm):
    """A policy with nothing to learn."""

    policy: Closure

    def __call__(self, weights: PyTree, scales: Any, t: Scalar, states: States) -> AbstractLaw:
        return jax.vmap(lambda x: self.policy(t, x))(states)
