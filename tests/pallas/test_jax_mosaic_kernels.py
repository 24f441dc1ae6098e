"""The kernels that JAX ships for the Mosaic GPU back end, in the simulator.

Each is right and clean, or has a finding that goes away when the missing synchronization is put into its source.
"""

import functools
import importlib
import inspect
import re
import sys
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from small_integers import integers
from target_runs import simulator_only

import mgpu

# With a GPU, these kernels size their grids by its multiprocessors.
pytestmark = [simulator_only, pytest.mark.filterwarnings("ignore::DeprecationWarning")]
A, B = integers(512, 256, dtype=np.float16), integers(256, 256, seed=1, dtype=np.float16)
EXPERTS, SIZES = integers(3, 256, 256, seed=2, dtype=np.float16), np.array([200, 0, 312], np.int32)
PRODUCT = np.float32(A) @ np.float32(B)
GROUPED = np.einsum("mk,mkn->mn", np.float32(A), np.float32(np.repeat(EXPERTS, SIZES, 0)))
BLOCKS = {"block_m": 64, "block_n": 128, "block_k": 64, "max_concurrent_steps": 2, "grid_block_n": 1}


def shipped(name, *edits):
    """Returns one of JAX's modules. Each edit is a pattern, and what to put in its place."""
    module = importlib.import_module(f"jax.experimental.pallas.ops.gpu.{name}_mgpu")
    if not edits:
        return module
    source = functools.reduce(lambda text, edit: re.sub(*edit, text), edits, inspect.getsource(module))
    mended = sys.modules[f"mended_{name}"] = types.ModuleType(f"mended_{name}")
    exec(compile(source, module.__file__, "exec"), vars(mended))
    mended.cuda_versions = getattr(module, "cuda_versions", None)
    return mended


def hopper_matmul(m):
    config = m.TuningConfig(128, 64, 64, 2, cluster_dimension=m.MatmulDimension.M)
    return "sm_90a", lambda a, b: m.matmul(a, b, None, config), (A, B), PRODUCT


def blackwell_matmul(m, pairs=False):
    return "sm_100a", lambda a, b: m.matmul_kernel(a, b, m.TuningConfig(128, 64, 64, 2, pairs)), (A, B), PRODUCT


def ragged_dot(m):
    return "sm_90a", lambda a, b, n: m.ragged_dot(a, b, group_sizes=n, **BLOCKS), (A, EXPERTS, SIZES), GROUPED


def transposed_ragged_dot(m):
    expected = np.stack([x.T @ x for x in np.split(np.float32(A), np.cumsum(SIZES)[:-1])])
    return "sm_90a", lambda a, n: m.transposed_ragged_dot(a, a, group_sizes=n, **BLOCKS), (A, SIZES), expected


def blackwell_ragged_dot(m):
    config = m.TuningConfig(128, 64, 64, 2, True, 1, shipped("blackwell_matmul").MatmulDimension.N)
    return "sm_100a", lambda a, b, n: m.ragged_dot_kernel(a, b, n, config), (A, EXPERTS, SIZES), GROUPED


def attention(m):
    def with_gradients(function, *arrays):
        result, pull_back = jax.vjp(function, *arrays)
        return jnp.stack([result, *pull_back(result)])

    arrays = np.random.default_rng(0).standard_normal((3, 1, 256, 1, 64)).astype(np.float16) / 2
    config = m.TuningConfig(64, 64, 2, block_q_dkv=64, block_kv_dkv=64, block_q_dq=64, block_kv_dq=64)
    expected = with_gradients(functools.partial(jax.nn.dot_product_attention, scale=1.0), *np.float32(arrays))
    return "sm_90a", functools.partial(with_gradients, lambda *x: m.attention(*x, config)), arrays, expected


_AWAIT_STORE = r"(plgpu.wait_smem_to_gmem\()1(, wait_read_only=True\))", r"\g<1>0\2"
# The second block of a pair waits on a warp that nothing else waits for, and that can so miss a phase.
_WAIT_BEFORE_LOADS = [
    (r"(warp_id == MMA_WARP)(, local_index > 1)", r"(\1) & is_lead_block\2"),
    (
        r"(def _memory\(\):\n)( +)",
        r"\1\2wait = lambda: plgpu.barrier_wait(store_done_barrier.at[acc_slot])\n"
        r"\2pl.when((cluster_idx != 0) & (local_index > 1))(wait)\n\2",
    ),
]
# Before jax 0.12, both blocks of a pair cancel clusters.
_CANCEL_AS_A_PAIR = r'thread_axis="wg"\)', 'thread_axis="wg", cluster_axes=("x",))'
# Each kernel's module and call, the kinds of finding that it has, and the edits that mend it.
KERNELS = {
    "Hopper matmul": ("hopper_matmul", hopper_matmul, set(), ()),
    # It exits with a TMA store in flight.
    "Blackwell matmul": ("blackwell_matmul", blackwell_matmul, {"in-flight"}, [_AWAIT_STORE]),
    "Blackwell matmul in pairs": (
        "blackwell_matmul",
        functools.partial(blackwell_matmul, pairs=True),
        {"barrier-misuse"},
        [_AWAIT_STORE, *_WAIT_BEFORE_LOADS, _CANCEL_AS_A_PAIR],
    ),
    # These two refill a slot that a wgmma is still reading.
    "ragged dot": (
        "ragged_dot",
        ragged_dot,
        {"in-flight"},
        [
            (
                r"(?s)(lambda _, lhs_smem, rhs_smem: )(plgpu.wgmma\(.*?else rhs_smem,\s+\))",
                r"\1(\2, plgpu.wgmma_wait(0))[1]",
            )
        ],
    ),
    "transposed ragged dot": (
        "transposed_ragged_dot",
        transposed_ragged_dot,
        {"in-flight"},
        [("if max_concurrent_steps == 1:", "if True:")],
    ),
    # The first block overwrites the second one's accumulator, having waited only for its own to be read.
    "Blackwell ragged dot": (
        "blackwell_ragged_dot",
        blackwell_ragged_dot,
        {"race"},
        [
            (r"store_done_barrier=plgpu.Barrier\(", 'store_done_barrier=plgpu.ClusterBarrier(collective_axes=("x",), '),
            *_WAIT_BEFORE_LOADS,
        ],
    ),
    # The backward pass hands buffers that it has loaded from back to TMA with no proxy fence.
    "attention": (
        "attention",
        attention,
        {"missing-fence"},
        [(r"(plgpu.barrier_arrive\((lse|delta)_consumed_barrier\))", r"plgpu.commit_smem(); \1")],
    ),
}


def check(build, module):
    """With few multiprocessors, a persistent block takes several tiles and reuses its buffers."""
    target, function, arrays, expected = build(module)
    with mgpu.target(target, multiprocessors=2):
        return mgpu.sim.check(jax.jit(function), *arrays), expected


@pytest.mark.parametrize("name", KERNELS)
def test_it_is_right_and_clean_once_its_bugs_are_mended(name):
    module, build, kinds, edits = KERNELS[name]
    report, expected = check(build, shipped(module))
    assert kinds <= {finding.kind for finding in report.findings}, str(report)
    if edits:
        report, _ = check(build, shipped(module, *edits))
    # Until jax 0.12 mended it, `dynamic_scheduling_loop` raced in a cluster.
    is_open = name == "Blackwell matmul in pairs" and jax.__version_info__ < (0, 12)
    assert not [x for x in report.findings if not (is_open and "try_cancel" in x.message)], str(report)
    np.testing.assert_allclose(np.float32(report.outputs), expected, atol=2e-3 * abs(expected).max())
