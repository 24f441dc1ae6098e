import collections
import concurrent.futures
import functools
import gc
import json
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
import small_kernels
from small_integers import integers
from small_kernels import X, array, load

import mgpu

torch = pytest.importorskip("torch")

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
needs_gpu = pytest.mark.skipif(DEVICE == "cpu", reason="It needs a GPU.")
kernel, adder, tma_scaler, column_sums = (
    functools.partial(getattr(small_kernels, name), wrap=mgpu.as_torch_gpu_kernel)
    for name in ("kernel", "adder", "tma_scaler", "column_sums")
)


def tensor(*shape, seed=0):
    return torch.tensor(integers(*shape, seed=seed), device=DEVICE)


def accumulator():
    return kernel(lambda ctx, x, total, _: (load(x) + load(total)).store_untiled(total), X, (), inout_shape=X)


@pytest.mark.parametrize("device", sorted({"cpu", DEVICE}))
def test_tensor_maps_and_workspaces(device):
    x, rows = tensor(16, 32).to(device), tensor(3, 128).to(device)
    assert torch.equal(tma_scaler()(x, torch.tensor(3.0, device=device)), 3 * x)
    sums = column_sums(3)
    assert torch.equal(sums(sums(rows)), 3 * rows.sum(0).expand(3, 128))


def test_containers_and_tensors_as_shapes():
    def body(ctx, given, out, _):
        (load(given["b"]) - load(given["a"][0])).store_untiled(out[0].first)
        load(given["b"]).store_untiled(out[0].second)

    a, b, pair = tensor(128).bfloat16(), tensor(128, seed=1).bfloat16(), collections.namedtuple("Pair", "first second")
    ((result,),) = kernel(body, {"b": b, "a": [a]}, ([pair(a, a)],))({"b": b, "a": [a]})
    assert torch.equal(result.first, b - a) and torch.equal(result.second, b)


def test_elements_under_a_byte_travel_packed():
    def body(ctx, x, out, _):
        nibbles = mgpu.FragmentedArray.load_strided(x, is_signed=True)
        nibbles.astype(np.int8).store_untiled(out)

    widen = kernel(body, array(1024, dtype=ml_dtypes.int4), array(1024, dtype=np.int8))
    assert widen(torch.tensor([0x8F, 0x70] * 256, dtype=torch.uint8, device=DEVICE)).tolist() == [-1, -8, 0, 7] * 256


@pytest.mark.parametrize(
    "view", [lambda x: x[:256:2], lambda x: x[1:129], lambda x: x[:1].expand(128), lambda x: torch._neg_view(x[:128])]
)
def test_any_view_is_read_as_pytorch_reads_it(view):
    x = view(tensor(300) + 7)
    assert torch.equal(adder()(x), x + 1)


@pytest.mark.parametrize("part", [slice(128), slice(1, 129), slice(0, 256, 2)])
def test_an_in_out_is_updated_in_place(part):
    x, whole = tensor(128), tensor(300)
    expected, total, version = whole.clone(), whole[part], whole._version
    expected[part] += x
    assert accumulator()(x, total)[0] is total and torch.equal(whole, expected) and whole._version > version


def test_an_input_keeps_its_values_when_it_overlaps_an_in_out():
    whole = tensor(132)
    expected = whole[:128] + whole[4:]
    assert torch.equal(accumulator()(whole[:128], whole[4:])[0], expected)
    with pytest.raises(ValueError, match="share memory"):
        kernel(lambda ctx, a, b, _: None, (), (), inout_shape=(X, X))(whole[:128], whole[4:])


@pytest.mark.parametrize(
    "arguments, error, message",
    [
        (lambda x: (x,), TypeError, "takes 2 arguments"),
        (lambda x: (X, x), TypeError, r"arguments\[0\] must be a dense torch.Tensor"),
        (lambda x: (x.to_sparse(), x), TypeError, "dense"),
        (lambda x: (x, x[:64]), ValueError, r"\[1\] must have shape \(128,\), but has \(64,\)"),
        (lambda x: (x.half(), x), TypeError, "must be torch.float32, but is torch.float16"),
        (lambda x: (x.to("meta"), x), ValueError, "on meta and on"),
        (lambda x: (x.clone().requires_grad_(), x), NotImplementedError, "torch.autograd.Function"),
    ],
)
def test_wrong_arguments(arguments, error, message):
    with pytest.raises(error, match=rf"^\S*test_torch.py:\d+: .*{message}"):
        accumulator()(*arguments(tensor(128)))


def test_a_gradient_from_a_second_launch():
    scale, three = tma_scaler(), torch.tensor(3.0, device=DEVICE)

    class Triple(torch.autograd.Function):
        forward = backward = staticmethod(lambda ctx, x: scale(x, three))

    x = tensor(16, 32).requires_grad_()
    Triple.apply(x).sum().backward()
    assert (x.grad == 3).all()


def test_the_checker_and_the_profiler_see_cpu_tensors(tmp_path):
    def body(ctx, x, out, _):
        with ctx.named_region("copy"):
            mgpu.memref_store(mgpu.memref_load(x, (mgpu.thread_idx(),)), out, (mgpu.thread_idx(),))

    x = tensor(128).cpu()
    assert torch.equal(kernel(body, X, X, prof_spec=mgpu.profiler.ProfilerSpec(8, tmp_path))(x), x)
    assert "copy" in {event["name"] for event in json.loads(next(tmp_path.iterdir()).read_text())["traceEvents"]}
    overrun = kernel(body, X, X, threads=256)
    assert mgpu.sim.check(overrun, x).findings[0].kind == "out-of-bounds"
    with pytest.raises(RuntimeError, match="out-of-bounds"):
        overrun(x)


@pytest.mark.parametrize(
    "options",
    [
        {"backend": "aot_eager"},
        pytest.param({}, marks=[pytest.mark.exhaustive] * (DEVICE == "cpu")),
        pytest.param({"mode": "reduce-overhead"}, marks=needs_gpu),
    ],
)
def test_torch_compile_takes_the_whole_graph(options):
    scale, add = tma_scaler(), accumulator()

    def function(x, factor):
        total = x.new_ones(128)
        add(scale((2 * x).T, factor).flatten()[1:129], total)
        return total - 1

    torch.compiler.reset()
    compiled = torch.compile(function, fullgraph=True, **options)
    for seed in range(4):
        x = tensor(32, 16, seed=seed)
        assert torch.equal(compiled(x, torch.tensor(3.0, device=DEVICE)), 6 * x.T.flatten()[1:129])


def test_threads():
    add, x = adder(), tensor(128)
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert all(torch.equal(y, x + 1) for y in pool.map(add, [x] * 16))


@needs_gpu
def test_it_runs_on_the_current_stream():
    add, x = adder(), torch.zeros(128, device=DEVICE)
    add(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        assert (add(x.fill_(5)) == 6).all()


@needs_gpu
@pytest.mark.parametrize("uses_pdl", [False, True])
def test_a_cuda_graph_outlives_its_kernels(uses_pdl):
    scale, sums = tma_scaler(uses_pdl=uses_pdl), column_sums(4, uses_pdl=uses_pdl)
    x, two, graph = tensor(16, 32), torch.tensor(2.0, device=DEVICE), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = sums(scale(scale(x, two), two).view(4, 128))
    del scale, sums
    gc.collect()
    for seed in range(3):
        x.copy_(tensor(16, 32, seed=seed))
        graph.replay()
        assert torch.equal(result[0], 4 * x.view(4, 128).sum(0))


@pytest.mark.parametrize("imports", ["mgpu, torch, triton", "torch, triton, mgpu"])
def test_two_llvms_share_a_process_and_jax_stays_idle(imports):
    pytest.importorskip("triton")
    script = f"""import {imports}
from jax._src import xla_bridge
x = torch.ones(128, device="{DEVICE}")
body = lambda ctx, x, out, _: mgpu.FragmentedArray.load_strided(x).log().store_untiled(out)
assert not mgpu.as_torch_gpu_kernel(body, (1, 1, 1), (128, 1, 1), x, x, ())(x).any()
assert not xla_bridge.backends_are_initialized()
"""
    subprocess.run(["env", "MGPU_CACHE_SIZE=0", sys.executable, "-c", script], check=True)
