"""Run as a script: batches through the public API, with the kernel in Triton's interpreter."""

import os

os.environ["TRITON_INTERPRET"] = "1"

import jax
import numpy as np
import triton.language as tl
from triton.runtime.interpreter import TensorHandle

from rlcontrol.planning import gpu_kernel
from rlcontrol.planning.triton_induction import induction
from tests.planning.test_gpu_kernel import check_against_the_plain_path

launches = []


def pointer(array):
    kind = tl.pointer_type(
        {"float32": tl.float32, "float64": tl.float64, "int32": tl.int32}[array.dtype.name]
    )
    return tl.tensor(TensorHandle(np.array([array.ctypes.data], np.uint64), kind), kind)


def interpreted(arrays, results, warps, **sizes):
    def run(*arrays):
        arrays = [np.ascontiguousarray(x) for x in arrays]
        found = [np.full(x.shape, -7, x.dtype) for x in results]
        induction[(len(found[0]),)](*map(pointer, arrays + found), **sizes)
        launches.append(sizes)
        return found

    return jax.pure_callback(run, results, *arrays)


def switch(on):
    gpu_kernel.available = lambda: on


gpu_kernel.launch = interpreted
# A GPU takes a batch whole, where a CPU would take its members in turn.
jax.default_backend = lambda: "gpu"
check_against_the_plain_path(switch)
print(len(launches))
