"""What the schedule pass decides, and that any decision gives the same result."""

import functools
import pathlib
import re
import runpy

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import random_kernels
from target_runs import checked, on_target

import mgpu
from mgpu import ds, tile
from mgpu.dialect import pipeline
from mgpu.dialect.schedule import schedule
from mgpu.ir.printing import parse_program, print_program

EXAMPLES = pathlib.Path(__file__).parents[2] / "examples"
GENERATIONS = ["sm_80", "sm_90a", "sm_100a"]
A, B = np.random.default_rng(0).integers(-3, 4, (2, 256, 256)).astype(jnp.bfloat16)
WIDE_A, WIDE_B = A.astype(np.float32), B.astype(np.float32)


@functools.cache
def example(name):
    return runpy.run_path(str(next(EXAMPLES.glob(f"*_tile_kernel_{name}.py"))))[name]


def bf16(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.bfloat16)


def plain_matmul(a, b, **overrides):
    return example("matmul")(a, b, activation=lambda x: x, **overrides)


def _product(a, b, k, total=None, rows=slice(128)):
    return tile.dot(a[rows, ds(k, 64)], b[ds(k, 64), :128], total)


def _sum_over(a, b, stop, total, start=0):
    return mgpu.fori(stop, total, start=start, step=64)(lambda k, total: _product(a, b, k, total)).result


def _one_step(a, b, count):
    return _sum_over(a, b, 64, _sum_over(a, b, count * 64, tile.zeros((128, 128))))


def _no_step(a, b, count):
    return _sum_over(a, b, (count - 1) * 64, _product(a, b, 0) * 2)


def _pipeline_in_a_while(a, b, count):
    def step(carry):
        return carry[0] + 128, _sum_over(a, b, carry[0] + 128, carry[1], start=carry[0])

    return mgpu.while_loop(lambda carry: carry[0] < count * 256, step, (0, tile.zeros((128, 128))))[1]


def _two_products_into_one_accumulator(a, b, count):
    loop = mgpu.fori(256, tile.zeros((128, 128)), step=128)
    return loop(lambda k, total: _product(a, b, k + 64, _product(a, b, k, total))).result


def _copy_before_the_loop(a, b, count):
    kept = a[:128, :64]
    return mgpu.fori(256, tile.zeros((128, 128)), step=64)(lambda k, x: tile.dot(kept, b[ds(k, 64), :128], x)).result


def _operand_that_warpgroups_share(a, b, count):
    loop = mgpu.fori(256, tile.zeros((128, 128)), step=64)
    return loop(lambda k, total: tile.dot(a[:128, ds(k, 64)], -b[ds(k, 64), :128], total)).result


def _carries_that_pass_through(a, b, count):
    def step(k, carry):
        return _product(a, b, k, carry[0]), carry[0], carry[2]

    last, before, one = mgpu.fori(256, (tile.zeros((128, 128)), tile.zeros((128, 128)), 1.0), step=64)(step).results
    return (last - before) * one


def _unrolled_by_the_author(a, b, count):
    def step(_, total):
        return functools.reduce(lambda total, k: _product(a, b, k % 256, total), range(0, 512, 64), total)

    return mgpu.fori(count + 1, tile.zeros((128, 128)))(step).result


_FIRST, _WHOLE = WIDE_A[:128, :64] @ WIDE_B[:64, :128], (WIDE_A @ WIDE_B)[:128, :128]
# All but `_no_step` and the last two have hung, raced or given wrong results in TileLang.
HARD_LOOPS = {
    _one_step: 2 * _FIRST,
    _no_step: 2 * _FIRST,
    _pipeline_in_a_while: _WHOLE,
    _two_products_into_one_accumulator: _WHOLE,
    _copy_before_the_loop: np.tile(WIDE_A[:128, :64], 4) @ WIDE_B[:, :128],
    _operand_that_warpgroups_share: -_WHOLE,
    _carries_that_pass_through: WIDE_A[:128, 192:] @ WIDE_B[192:, :128],
    _unrolled_by_the_author: 4 * _WHOLE,
}


@pytest.mark.parametrize("target", GENERATIONS)
@pytest.mark.parametrize("compute", HARD_LOOPS, ids=lambda x: x.__name__[1:])
def test_a_loop_that_is_hard_to_pipeline(compute, target):
    def body(a, b, count, out):
        out[...] = compute(a, b, count[()])

    with on_target(target):
        result = checked(tile.kernel(body, grid=1, out_shape=_WHOLE, warpgroups=2), A, B, np.int32(1))
    np.testing.assert_array_equal(result, HARD_LOOPS[compute])


@pytest.mark.parametrize(
    "overrides, said",
    [
        ({"warpgroups": 4}, "warpgroups=4"),
        ({"unit": "mma.sync"}, 'unit="mma.sync"'),
        ({"loads": "cp.async"}, 'by the consumers, ahead of its use (loads="cp.async"'),
        ({"loads": "direct", "stores": "direct"}, 'straight from registers (stores="direct")'),
        ({"stages": 1}, "its loads have one stage"),
        ({"specialize": False}, 'by the consumers, ahead of its use (loads="tma"'),
        ({"overlap": False, "persistent": False}, "overlap=False asks for that"),
        ({"persistent": True, "raster": 3, "multicast": "y"}, "stages=4, multicast"),
    ],
)
@pytest.mark.filterwarnings("ignore::mgpu.PerformanceWarning")
def test_an_override_takes_effect_and_changes_no_result(overrides, said):
    a, b = np.tile(A[:, :136], (2, 1))[:500], np.tile(B[:136], 2)[:, :264]
    matmul = jax.jit(functools.partial(plain_matmul, **overrides))
    with on_target("sm_90a"), mgpu.target(multiprocessors=4):
        assert said in mgpu.explain(matmul, a, b)
        result = checked(matmul, a, b)
    np.testing.assert_array_equal(result, (a.astype(np.float32) @ b.astype(np.float32)).astype(a.dtype))


@pytest.mark.parametrize(
    "target, columns, overrides, message",
    [
        ("sm_90a", 256, {"unit": "tcgen05"}, "tcgen05 cannot take"),
        ("sm_90a", 250, {"loads": "tma"}, "TMA cannot make this load: .* 16 bytes"),
        ("sm_80", 256, {"stores": "tma"}, "sm_80 has no TMA"),
        ("sm_80", 256, {"specialize": True}, "A producer needs a TMA load"),
        ("sm_90a", 256, {"multicast": "y"}, "an even size of the grid"),
        ("sm_90a", 256, {"occupancy": 2}, "room for 1 of these blocks"),
        ("sm_90a", 256, {"stages": 9}, "fewer stages"),
        ("sm_90a", 256, {"warpgroups": 1}, "do not fit the registers"),
    ],
)
def test_an_override_that_cannot_be_met_is_refused(target, columns, overrides, message):
    with pytest.raises(ValueError, match=message):
        mgpu.explain(functools.partial(plain_matmul, **overrides), bf16(256, 256), bf16(256, columns), target=target)


def test_explain_says_why_a_load_is_not_pipelined():
    def body(x, links, out):
        @mgpu.fori(4, (0, tile.zeros((64, 64))))
        def chase(_, carry):
            total = tile.dot(x[ds(carry[0], 64), :64], x[:64, 64:128], carry[1])
            return total.max().astype(np.int32), total + out[...]

        out[...] = chase.results[1]

    kernel = tile.kernel(body, grid=1, out_shape=(), inouts=1)
    text = mgpu.explain(kernel, A, np.zeros(4, np.int32), np.zeros((64, 64), np.float32), target="sm_90a")
    assert re.search("not by the producer: .* depends on .* not ahead of its use: .* the loop carries", text)
    assert "straight into registers: the kernel may also write this array" in text


def _main_loop(sass):
    """Returns the instructions of the shortest loop that multiplies."""
    lines = sass.splitlines()
    labels = {line.strip(" :"): number for number, line in enumerate(lines) if line.strip().startswith(".L")}
    branches = ((re.search(r"BRA.*`\((\S+)\)", line), number) for number, line in enumerate(lines))
    loops = ("\n".join(lines[labels[found[1]] : number]) for found, number in branches if found)
    return min((loop for loop in loops if "HGMMA" in loop and "EXIT" not in loop), key=len)


@pytest.mark.filterwarnings("error")
def test_a_large_matmul_is_persistent_and_keeps_a_product_in_flight():
    matmul, shapes = jax.jit(plain_matmul), [bf16(4096, 4096)] * 2
    text, (compiled,) = (inspect(matmul, *shapes, target="sm_90a") for inspect in (mgpu.explain, mgpu.compile))
    assert all(x in text for x in ("warpgroups=2", "specialize=True", "persistent=True", "raster=16", 'multicast="x"'))
    assert re.findall(r"HGMMA|DEPBAR.*0x\d", _main_loop(compiled.sass)) == [*["HGMMA"] * 4, "DEPBAR.LE gsb0, 0x1"]


@pytest.mark.filterwarnings("error")
def test_attention_takes_its_exponentials_while_a_product_runs():
    (compiled,) = mgpu.compile(example("attention"), *[bf16(1, 2048, 16, 128)] * 3, target="sm_90a")
    products, between, after = re.split(r"DEPBAR.*0x[01]", _main_loop(compiled.sass))
    assert products.count("HGMMA") == 16 and between.count("MUFU.EX2") >= 64 and "MUFU" not in after


def test_tiles_that_are_loaded_after_a_reduction_are_prefetched():
    angles = jax.ShapeDtypeStruct((64, 64), np.float32)
    plain, bare = (
        mgpu.compile(functools.partial(example("norm_rope"), **x), bf16(64, 32, 128), bf16(128), angles, angles)[0].ptx
        for x in ({}, {"prefetch": False, "occupancy": 9})
    )
    # The weight is the same for every block, which leaves the cosines and the sines.
    assert plain[: plain.index("shfl")].count("prefetch.global") == 2 and ".minnctapersm 4" in plain
    assert "prefetch.global" not in bare and ".minnctapersm 9" in bare


def test_the_pass_runs_on_parsed_text(monkeypatch):
    texts = []

    def recorded(program):
        texts.append(print_program(program))
        texts.append(print_program(scheduled := schedule(program)))
        return scheduled

    monkeypatch.setattr(pipeline, "schedule", recorded)
    mgpu.explain(lambda a, b: plain_matmul(a, b, stages=3), A, B, target="sm_90a")
    given, made = texts
    assert "mgpu.dot" in given and "lane.tma_load" in made and "mgpu.dot" not in made
    assert print_program(schedule(parse_program(given))) == made


@pytest.mark.parametrize("target", ["sm_80", "sm_100a", "sm_120"])
@pytest.mark.parametrize("path", sorted(EXAMPLES.glob("*_tile_kernel_*.py")), ids=lambda path: path.stem)
@pytest.mark.exhaustive
def test_an_example_is_right_and_clean_on_the_other_generations(path, target, monkeypatch):
    monkeypatch.setenv("MGPU_CHECK", "strict")
    monkeypatch.setenv("MGPU_ASSEMBLE", "1")
    with on_target(target):
        runpy.run_path(str(path), run_name="__main__")


@pytest.mark.parametrize("seed, target", [(2, "sm_80"), (5, "sm_90a"), (8, "sm_100a")])
def test_a_random_kernel_is_clean_and_equals_numpy(seed, target):
    with on_target(target), mgpu.target(multiprocessors=2):
        assert random_kernels.run(seed)
