import numpy as np
import pytest
from raw_kernels import array, i32, index, kernel, thread

import mgpu
from mgpu.compiler import codegen
from mgpu.ir import ptx, types
from mgpu.ir.bindings import gpu, llvm, memref


def constant(number, **options):
    return kernel(lambda out: memref.store(i32(number), out, []), (), array(()), **options)


def test_every_stage():
    (compiled,) = mgpu.compile(constant(12345, kernel_name="answer"), target="sm_100a")
    assert compiled.target == "sm_100a" and "answer" in compiled.name
    assert "memref.store" in compiled.mlir and "store i32 12345" in compiled.llvm and "12345" in compiled.ptx
    assert compiled.cubin.startswith(b"\x7fELF") and "STG" in compiled.sass
    assert 0 < compiled.resources.registers < 32 and compiled.resources.spill_bytes == 0


def test_equal_kernels_are_compiled_once(monkeypatch):
    calls = []
    generate = codegen.generate_ptx
    monkeypatch.setattr(codegen, "generate_ptx", lambda *args: calls.append(args) or generate(*args))
    assert [int(constant(number)()) for number in (7001, 7001, 7002)] == [7001, 7001, 7002]
    assert len(calls) == 2


def test_dump_keeps_a_hostile_name_inside_its_folder(monkeypatch, tmp_path):
    monkeypatch.setenv("MGPU_DUMP", str(tmp_path / "dump"))
    assert constant(1, kernel_name='../"x";\n$(y)')() == 1
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert {path.parent.name for path in files} == {"dump"}
    assert sorted(path.suffix for path in files) == [".cubin", ".ll", ".mlir", ".ptx", ".sass", ".txt"]


@pytest.mark.parametrize("variable, text", [("MOSAIC_GPU_DUMP_PTX", ".entry"), ("MOSAIC_GPU_DUMP_SASS", "EXIT")])
def test_printed_on_a_cache_hit_too(monkeypatch, capsys, variable, text):
    constant(2)()
    monkeypatch.setenv(variable, "1")
    constant(2)()
    assert text in capsys.readouterr().out


def test_source_file_with_an_awkward_name():
    scope = {"memref": memref, "i32": i32}
    exec(compile("def body(out):\n    memref.store(i32(3), out, [])", 'a "b"\\é\n.py', "exec"), scope)
    awkward = kernel(scope["body"], (), array(()))
    assert awkward() == 3
    assert "a %22b%22%5C%C3%A9%0A.py" in mgpu.compile(awkward)[0].ptx


def test_spills_warn():
    def body(x, out):
        held = [memref.load(x, [index(i), thread()]) for i in range(100)]
        gpu.barrier()
        for i, value in enumerate(held):
            memref.store(value, out, [index(i), thread()])

    x = array((100, 1024))
    with pytest.warns(mgpu.PerformanceWarning, match="spill") as caught:
        (compiled,) = mgpu.compile(kernel(body, (x,), x, threads=1024), x)
    assert compiled.resources.spill_bytes > 0 and caught[0].filename == __file__


def test_too_many_registers_is_an_error_in_the_simulator_too():
    def body(out):
        text = (
            "wgmma.fence.sync.aligned; wgmma.mma_async.sync.aligned.m64n256k16.f32.f16.f16 "
            f"{ptx.register_list(0, 128)}, $128, $128, 0, 1, 1, 0, 0;"
            "wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;"
        )
        results = ptx.emit(text, types.c(0, types.integer(64)), results=[out.type.element_type] * 128)
        memref.store(results[5], out, [])

    with mgpu.target("sm_90a"), pytest.raises(ValueError, match="too many registers"):
        kernel(body, (), array((), np.float32), threads=1024)()


def test_assembling_simulated_kernels_on_request(monkeypatch):
    monkeypatch.setenv("MGPU_ASSEMBLE", "1")
    with pytest.raises(ValueError, match="ptxas refuses"):
        kernel(lambda out: llvm.inline_asm(None, [], "bar.sync 99;", "", has_side_effects=True), (), array(()))()


def test_pure_inline_ptx_merges_and_the_rest_does_not():
    def body(out):
        for position, pure in enumerate([True, True, False, False]):
            (value,) = ptx.emit(f"mov.u32 $0, {11 if pure else 22};", results=[types.integer(32)], pure=pure)
            memref.store(value, out, [index(position)])

    text = mgpu.compile(kernel(body, (), array((4,))))[0].ptx
    assert (text.count(", 11;"), text.count(", 22;")) == (1, 2)
