"""The library's and the examples' kernels are clean under many schedules, and their mutants are caught."""

import pathlib
import runpy

import jax
import ml_dtypes
import numpy as np
import pytest
from matmul_runs import matmul_with, operands
from mutation import mutate

import mgpu

FOLDER = pathlib.Path(__file__).parents[2] / "examples"
# Two only call the library. The third never reuses its accumulator, which leaves the fence in `tcgen05.mma` idle.
UNMUTATED = ("08_tuned_matmul", "17_transformer_block", "10_blackwell_matmul")
EXAMPLES = sorted(path for path in FOLDER.glob("*.py") if path.stem not in UNMUTATED)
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


def scaled(m, dtype, scale_dtype, run):
    """Also runs the kernel that rearranges scales. K takes more steps than there are stages."""
    k = 1248 * 8 // ml_dtypes.finfo(dtype).bits
    rng = np.random.default_rng(0)
    values = [rng.integers(-2, 3, (rows, k)).astype("f") for rows in (m, 40)]
    scales = [2.0 ** rng.integers(-1, 2, (rows, k // run)) for rows in (m, 40)]
    a, b = (x * scale.repeat(run, 1) for x, scale in zip(values, scales, strict=True))
    operands = [x.astype(dtype) for x in values] + [scale.astype(scale_dtype) for scale in scales]

    def program():
        with mgpu.target("sm_100a"):
            return np.array_equal(mgpu.ops.scaled_matmul(*operands), a @ b.T)

    return program


def padded(k):
    """Rows that TMA cannot step over are staged through registers."""
    rng = np.random.default_rng(0)
    a, b = (rng.integers(-2, 3, shape).astype("f") for shape in ((70, k), (k, 33)))
    return lambda: np.array_equal(mgpu.ops.matmul(a.astype(BF16), b.astype(BF16)), (a @ b).astype(BF16))


PROGRAMS = {
    "blackwell-pair": lambda: blackwell(256),
    "blackwell-alone": lambda: blackwell(128),
    "hopper-cluster": lambda: hopper((2, 1), BF16),
    "hopper-alone": lambda: hopper((1, 1), np.float32),
    **{path.stem: lambda path=path: example(path) for path in EXAMPLES},
}
ALL_PROGRAMS = PROGRAMS | {
    "mxfp8-pair": lambda: scaled(130, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e8m0fnu, 32),
    "nvfp4-alone": lambda: scaled(70, ml_dtypes.float4_e2m1fn, ml_dtypes.float8_e4m3fn, 16),
    "padding": lambda: padded(77),
    "10_blackwell_matmul": lambda: example(FOLDER / "10_blackwell_matmul.py"),
}


@pytest.mark.parametrize("name", ALL_PROGRAMS)
def test_clean_over_eight_schedules(name):
    report = mgpu.sim.check(ALL_PROGRAMS[name](), schedules=8)
    assert report.outputs and not report.findings, str(report)


@pytest.mark.parametrize("name", PROGRAMS)
def test_each_mutant_is_reported_at_the_right_line_or_harmless(name):
    for mutant, report in mutate(PROGRAMS[name]()):
        named = {line for finding in report.findings for line in finding.locations}
        verdict = "reported" if named & mutant.right_lines else None if named else mutant.why_harmless
        print(f"{name}: {mutant.action} {mutant.opcode} at {':'.join(map(str, mutant.source))}: {verdict}")
        assert verdict and (named or report.outputs), f"{mutant}\n{report}"
