"""One solver for each objective, inside the batching rule, inside the derivative rule."""

import dataclasses
import functools

import equinox as eqx
import jax

from rlcontrol.core.batching import in_turn
from rlcontrol.objectives import AverageReward, Discounted, FiniteHorizon, TotalReward
from rlcontrol.planning import discounted, finite_horizon, gradients, undiscounted
from rlcontrol.planning.backup import Follow, Problem
from rlcontrol.planning.solution import Settings, Solution

_SOLVERS = {
    FiniteHorizon: finite_horizon.solve,
    Discounted: discounted.solve,
    AverageReward: undiscounted.solve,
    TotalReward: undiscounted.solve,
}


def _run(arguments: tuple[Problem, Settings], member: bool) -> Solution:
    problem, settings = arguments
    solution = _SOLVERS[type(problem.objective)](problem, settings, member)
    return (
        dataclasses.replace(solution, policy=None)
        if isinstance(problem.choice, Follow)
        else solution
    )


def _is_matrix_product(batched: tuple[Problem, Settings]) -> bool:
    """Whether a batch shares its probabilities, so that one product backs up all members."""
    model, objective, choice = batched[0].model, batched[0].objective, batched[0].choice
    if not isinstance(objective, FiniteHorizon) or model.horizon is not None:
        return False
    kernel = model.at(0).kernel
    policy = choice.policy if isinstance(choice, Follow) else False
    return kernel.multiplies and not any(jax.tree.leaves((kernel, policy)))


def _chunk(problem: Problem) -> int:
    """How many members a CPU takes at a time: several, if a step of one is mostly overhead."""
    model = problem.model
    if not isinstance(problem.objective, FiniteHorizon):
        return 1
    # Before JAX 0.12 that overhead is larger. But users' functions are kept out of a further
    # batch there, for the reason given in `compiling`.
    most = 8192 if jax.__version_info__ < (0, 12) and not model.calls_functions else 200
    return 32 if model.allowed.size * model.num_states <= most else 1


@eqx.filter_custom_jvp
def solution_of(problem: Problem, settings: Settings) -> Solution:
    """The answer, unchecked. It has no policy if the problem follows one."""
    batchable = in_turn(
        functools.partial(_run, member=False),
        member=functools.partial(_run, member=True),
        together=_is_matrix_product,
        chunk=_chunk(problem),
    )
    return batchable((problem, settings))


@solution_of.def_jvp
def _(
    primals: tuple[Problem, Settings], changes: tuple[Problem, Settings]
) -> tuple[Solution, Solution]:
    # Calling the function itself lets the rule be differentiated again.
    solution = solution_of(*primals)
    unchanged = jax.tree.map(lambda _: None, solution)
    return solution, dataclasses.replace(
        unchanged, **gradients.tangents(primals[0], changes[0], solution)
    )
