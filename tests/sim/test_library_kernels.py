"""The library's matmuls and the examples are clean under many schedules, and their mutants are caught."""

import pathlib
import runpy

import jax
import ml_dtypes
import numpy as np
import pytest
from matmul_runs import matmul_with, operands
from mutation import mutate

import mgpu

EXAMPLES = sorted((pathlib.Path(__file__).parents[2] / "examples").glob("*.py"))
ONLY_CALL_THE_LIBRARY = ("08_tuned_matmul", "17_transformer_block")
BF16 = np.dtype(ml_dtypes.bfloat16)


def example(path):
    def program():
        """Returns whether the example's own assertions held."""
        try:
            runpy.run_path(str(path), run_name="__main__")
        except AssertionError:
            return False
        return True

    return program


def product(shape, out_dtype, target, **config):
    (a, b, exact), matmul = operands(*shape), matmul_with(out_dtype=out_dtype, **config)

    def program():
        with mgpu.target(target):
            return np.array_equal(jax.jit(lambda *arrays: matmul(*arrays))(a, b), exact.astype(out_dtype))

    return program


def hopper(cluster, out_dtype):
    """Few blocks walk several tiles, so that every stage and staging buffer is reused."""
    return product((512, 512, 320), out_dtype, "sm_90a", multiprocessors=2, tile=(128, 256), cluster=cluster, stages=3)


def blackwell(m):
    """One block, or one pair, walks four tiles, so that both accumulators are reused."""
    return product((m, 1024, 128), BF16, "sm_100a", multiprocessors=1, stages=3)


PROGRAMS = {
    "blackwell-pair": lambda: blackwell(256),
    "blackwell-alone": lambda: blackwell(128),
    "hopper-cluster": lambda: hopper((2, 1), BF16),
    "hopper-alone": lambda: hopper((1, 1), np.float32),
    "hopper-split-k": lambda: product((128, 256, 512), np.float32, "sm_90a", tile=(128, 256), splits=2, stages=3),
    **{path.stem: lambda path=path: example(path) for path in EXAMPLES},
}
# One instruction of each of these is idle in that program, as no rule of `mutation.py` can tell from the PTX.
IDLE = {
    ("hopper-split-k", "mbarrier.arrive.shared::cta.b64"): "it frees the last slot, and no tile follows",
    ("10_blackwell_matmul", "tcgen05.fence::after_thread_sync"): "no other thread has used the accumulator yet",
    ("10_blackwell_matmul", "tcgen05.wait::ld.sync.aligned"): "nothing overwrites what the load reads",
}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.exhaustive] * (name in ONLY_CALL_THE_LIBRARY)) for name in PROGRAMS]
)
def test_clean_over_eight_schedules(name):
    report = mgpu.sim.check(PROGRAMS[name](), schedules=8)
    assert report.outputs and not report.findings, str(report)


@pytest.mark.parametrize("name", [name for name in PROGRAMS if name not in ONLY_CALL_THE_LIBRARY])
def test_each_mutant_is_reported_at_the_right_line_or_harmless(name):
    idle = dict(IDLE)
    for mutant, report in mutate(PROGRAMS[name]()):
        if named := {line for finding in report.findings for line in finding.locations}:
            verdict = "reported" if named & mutant.right_lines else None
        else:
            verdict = mutant.why_harmless or idle.pop((name, mutant.opcode), None)
        print(f"{name}: {mutant.action} {mutant.opcode} at {':'.join(map(str, mutant.source))}: {verdict}")
        assert verdict and (named or report.outputs), f"{mutant}\n{report}"
