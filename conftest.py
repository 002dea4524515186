"""Settings that the tests and the docstring examples share."""

import gc
import os
from pathlib import Path

import jax
import jax.numpy as jnp
import matplotlib
import numpy as np
import pytest

import rlcontrol as rl

# One needs Triton, and the other is a script.
collect_ignore = ["rlcontrol/planning/triton_induction.py", "tests/planning/interpreted_kernel.py"]
matplotlib.use("agg")
matplotlib.rcParams["figure.max_open_warning"] = 0

# The tests spend their time compiling, and these flags shorten it. The notebooks and the benchmarks
# check their answers with the compiler as it comes.
_QUICKER = (
    "--xla_cpu_use_fusion_emitters=false"
    if jax.__version_info__ < (0, 11)
    else "--xla_backend_optimization_level=1"
)
os.environ["XLA_FLAGS"] = f"{_QUICKER} {os.environ.get('XLA_FLAGS', '')}"


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if isinstance(item, pytest.DoctestItem):
            item.add_marker("examples")


@pytest.fixture(autouse=True)
def _example_names(doctest_namespace):
    doctest_namespace.update(jax=jax, jnp=jnp, np=np, rl=rl)


@pytest.fixture(autouse=True)
def _release_programs():
    """Compiled programs pile up memory mappings, and Linux ends a process at 65,530 of them."""
    yield
    maps = Path("/proc/self/maps")
    if maps.exists() and maps.read_bytes().count(b"\n") > 30_000:
        jax.clear_caches()
        gc.collect()


@pytest.fixture(params=["float32", "float64"])
def dtype(request):
    """Run the test in both precisions."""
    with jax.enable_x64(request.param == "float64"):
        yield np.dtype(request.param)


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and jax.default_backend() != "gpu":
        pytest.skip("needs a GPU")
