"""The Triton kernel gives what the plain path gives, and compiles for an H100."""

import os
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import rlcontrol as rl
from tests import oracles

triton = pytest.importorskip("triton")


def awkward_batches():
    """Odd sizes, ties, masks, terminal states and rewards, discounts; shared and nested batches."""
    p, r = oracles.random_arrays(1, 11, 5, batch=(3,))
    p[:, :, 3], r[:, :, 3] = p[:, :, 1], r[:, :, 1]
    rng = np.random.default_rng(0)
    masks = {
        "allowed": (rng.random((11, 5)) < 0.7) | (np.arange(5) == 4),
        "terminal": np.arange(11) == 2,
    }
    final, discounts = rng.normal(size=11), jnp.array([0.5, 0.9, 1.0])

    def solved(p, r, discount):
        objective = rl.FiniteHorizon(9, terminal_reward=final, discount=discount)
        return rl.solve(rl.MDP(p, r, **masks), objective)

    def total(r):
        each = jax.vmap(solved)(p, r, discounts)
        return each.values.sum(), each

    slopes, each = jax.jit(jax.grad(total, has_aux=True))(r)
    shared = jax.vmap(lambda p: jax.vmap(lambda r: solved(p, r, 0.9))(r))
    return (
        slopes,
        each,
        jax.jit(shared)(p[:2]),
        jax.jit(jax.vmap(lambda r: solved(p[0], r, 1.0)))(r),
    )


def check_against_the_plain_path(switch):
    results = []
    for on in (False, True):
        switch(on)
        jax.clear_caches()
        results.append(awkward_batches())
    for plain, kernel in zip(*map(jax.tree.leaves, results), strict=True):
        np.testing.assert_allclose(kernel, plain, rtol=2e-6, atol=2e-6)


def test_in_the_interpreter():
    root = Path(__file__).parents[2]
    script = [sys.executable, Path(__file__).with_name("interpreted_kernel.py")]
    env = os.environ | {"PYTHONPATH": str(root), "JAX_PLATFORMS": "cpu"}
    done = subprocess.run(script, env=env, capture_output=True, text=True)
    assert (done.returncode, done.stdout.strip()) == (0, "3"), done.stderr


@pytest.mark.gpu
def test_on_a_gpu(monkeypatch):
    pytest.importorskip("jax_triton")
    check_against_the_plain_path(
        lambda on: monkeypatch.setenv("RLCONTROL_GPU_KERNEL", str(int(on)))
    )


@pytest.mark.parametrize(("floats", "states", "actions"), [("fp32", 30, 7), ("fp64", 16, 4)])
def test_it_compiles_for_sm_90(floats, states, actions, tmp_path, monkeypatch):
    from triton.backends.compiler import GPUTarget

    from rlcontrol.planning.triton_induction import induction

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    sizes = {
        "states": states,
        "actions": actions,
        "horizon": 100,
        "padded_states": triton.next_power_of_2(states),
        "padded_actions": triton.next_power_of_2(actions),
        "shared_transitions": False,
        "tie": 2.0**-22,
    }
    signature = {
        name: "constexpr"
        if name in sizes
        else "*i32"
        if name in ("terminal", "policy_out")
        else f"*{floats}"
        for name in induction.arg_names
    }
    source = triton.compiler.ASTSource(induction, signature, sizes)
    built = triton.compile(source, target=GPUTarget("cuda", 90, 32), options={"num_warps": 4})
    assert ".target sm_90" in built.asm["ptx"]
    assert built.asm["cubin"].startswith(b"\x7fELF")
