import os
import socket
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import rlcontrol as rl
from rlcontrol.core import sweeps


def solved(inputs):
    model = rl.problems.garnet(6, 2, key=inputs["key"])
    return rl.solve(model, rl.FiniteHorizon(5, discount=inputs["discount"])), inputs["key"]


def assert_matches_vmap(**options):
    inputs = {"key": jax.random.split(jax.random.key(0), 11), "discount": np.linspace(0.5, 1, 11)}
    (found, keys), (expected, _) = rl.sweep(solved, inputs, **options), jax.vmap(solved)(inputs)
    assert (np.abs(found.values - expected.values).max((1, 2)) <= found.error_bound).all()
    np.testing.assert_array_equal(found.policy, expected.policy)
    assert (keys == inputs["key"]).all()


def discount_of(x):
    return rl.Discounted(x).complement


@pytest.mark.parametrize("chunk", [None, 4])
def test_one_device(chunk):
    assert_matches_vmap(chunk=chunk)


def test_the_chunk_follows_the_program_s_memory(monkeypatch):
    sizes, run = [], sweeps._run_chunk

    def spy(program, inputs, mesh):
        sizes.append(len(inputs))
        return run(program, inputs, mesh)

    spy.lower = run.lower
    monkeypatch.setattr(sweeps, "_run_chunk", spy)
    monkeypatch.setattr(sweeps, "_CPU_BUDGET", 2**20)
    found = rl.sweep(lambda x: jnp.sort(x * jnp.arange(2.0**14))[-1], np.arange(100.0))
    np.testing.assert_array_equal(found, np.arange(100) * (2**14 - 1))
    assert 4 <= max(sizes) <= 16


def test_a_sweep_can_be_traced_or_empty():
    total = jax.jit(jax.grad(lambda a: rl.sweep(lambda x: a * x, jnp.arange(7.0), chunk=3).sum()))
    assert total(2.0) == 21
    assert rl.sweep(jnp.sin, np.zeros((0, 3))).shape == (0, 3)


def test_errors_say_where():
    with pytest.raises(Exception, match=r"(?s)discount must be.*inputs 4 to 5"):
        rl.sweep(discount_of, np.array([0.1, 0.2, 0.3, 0.4, 0.5, 1.5]), chunk=2)
    with pytest.raises(ValueError, match="one length"):
        rl.sweep(jnp.sin, (np.zeros(2), np.zeros(3)))
    with pytest.raises(rl.TooLargeError, match="only what you need"):
        rl.sweep(lambda x: jnp.full(10**8, x), np.zeros(10**6))


def start(code, **environment):
    setup = "import jax; {}\nfrom tests.core.test_sweeps import *\n".format(
        environment.pop("setup", "")
    )
    environment = os.environ | {"JAX_PLATFORMS": "cpu"} | environment
    return subprocess.Popen(
        [sys.executable, "-c", setup + code], cwd=Path(__file__).parents[2], env=environment
    )


def exit_codes(*processes):
    try:
        return [process.wait(120) for process in processes]
    finally:
        for process in processes:
            process.kill()


def test_two_devices():
    code = "assert jax.device_count() == 2; assert_matches_vmap(chunk=2)"
    assert exit_codes(start(code, JAX_NUM_CPU_DEVICES="2")) == [0]


def test_two_processes_share_results_and_errors():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    code = (
        "assert_matches_vmap()\n"
        "with pytest.raises(Exception, match='discount must be|failed in process 1'):\n"
        "    rl.sweep(discount_of, np.array([0.5, 1.5]))"
    )
    setup = (
        "jax.distributed.initialize({0!r}, 2, {1}, coordinator_bind_address={0!r}, "
        "cluster_detection_method='deactivate')"
    )
    assert exit_codes(*(start(code, setup=setup.format(address, rank)) for rank in (0, 1))) == [
        0,
        0,
    ]
