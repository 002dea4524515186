"""deep-fbsde-nn on the 100-dimensional HJB equation: `python benchmarks/fbsde_peer.py`.

It needs PyTorch and Python 3.12, so it runs alone in an environment of its own.
"""

import contextlib
import io
import time

import torch
from deep_fbsde_nn.equations import HJBEquation
from deep_fbsde_nn.solvers import SolverConfig, StepwiseSolver

TRUTH, MOST_SECONDS = 4.590162, 100

if __name__ == "__main__":
    torch.manual_seed(0)
    began, device = time.perf_counter(), torch.device("cpu")
    config = SolverConfig(batch_size=64, num_timesteps=20, use_mlmc=False)
    solver, errors = StepwiseSolver(HJBEquation(100, device=device), config, device=device), []
    # The estimate wanders, so one pass through the band does not count.
    while (
        len(errors) < 3 or max(errors[-3:]) > 1e-3
    ) and time.perf_counter() - began < MOST_SECONDS:
        with contextlib.redirect_stdout(io.StringIO()):
            solver.train(n_iter=100)
        errors.append(abs(solver.model.Y0.item() / TRUTH - 1))
    print(
        f"{time.perf_counter() - began:.0f} s, {100 * len(errors)} updates; last errors",
        *(f"{x:.3%}" for x in errors[-3:]),
    )
