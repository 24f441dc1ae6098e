import re

import numpy as np
import pytest

import mgpu
from mgpu.compiler import assembler
from mgpu.ir.targets import TARGETS

KERNEL = """
    def body(ctx, x, out, scratch):
        values = mgpu.FragmentedArray.load_strided(x)
        values = values.exp(approx=True)  # µ, and a backslash \\
        values.store_untiled(out)

    x = np.zeros(512, np.float32)
    tiles = mgpu.Union([np.zeros(40_000, np.int8), np.zeros((8, 8), np.float16)])
    kernel = mgpu.as_gpu_kernel(body, (264, 2, 1), (128, 1, 1), x, x, {"tiles": tiles, "full": mgpu.Barrier(1, 2)})
"""


def test_the_summary(command, write):
    status, out, _ = command("inspect", write(KERNEL) + ":kernel", "--target", "H100")
    assert status == 0 and out.startswith("body for sm_90a\n")
    assert re.search(r"Launch +528 blocks \(264×2×1\) of 128 threads", out)
    assert re.search(r"Registers +\d+ a thread; none spill", out)
    assert re.search(r"scratch\['tiles'\]\[0\]: int8\[40000\] +40,000 .* from 0\n", out)
    assert re.search(r"scratch\['tiles'\]\[1\]: float16\[8, 8\] +128 .* from 0\n", out)
    assert re.search(r"scratch\['full'\]: Barrier +16 .* from 40,000\n", out)
    assert (
        "5 blocks on a multiprocessor, or 20 of 64 warps (31%), limited by shared memory. The grid is 0.8 waves" in out
    )
    assert re.search(r"special functions +4 .* MUFU 4\n", out)


def test_spills_and_tensor_memory_are_reported(command, write):
    subject = write("""
        def body(ctx, x, out, scratch):
            values = mgpu.optimization_barrier(mgpu.FragmentedArray.load_strided(x))
            mgpu.block_barrier()
            values.store_untiled(out)

        x = np.zeros(128 * 96, np.float32)
        scratch = [mgpu.TMEM((128, columns), np.float32) for columns in (64, 96)]
        kernel = mgpu.as_gpu_kernel(body, (1, 1, 1), (1024, 1, 1), x, x, scratch)
    """)
    _, out, _ = command("inspect", subject, "--target", "sm_100")
    assert re.search(r"Warning +\d+ bytes of registers spill", out) and re.search(r"Local memory.*\n +k.py:\d", out)
    assert re.search(r"Tensor memory +256 of 512 columns\n.* 64 .* from 0\n.* 96 .* from 64\n", out)


@pytest.mark.parametrize(
    "stage, instruction", [("mlir", "ex2|math.exp"), ("llvm", "ex2"), ("ptx", "ex2"), ("sass", "EX2")]
)
def test_each_stretch_follows_its_line(command, write, stage, instruction):
    _, out, _ = command("inspect", write(KERNEL, 'é "q" %41.py'), "--stage", stage.upper())
    _, *stretches = re.split(r'^(?://|;) \\xe9 "q" %41.py:', out, flags=re.M)
    holders = {text.split("\n")[0] for text in stretches if re.search(rf"^(?!declare).*({instruction})", text, re.M)}
    assert holders == {"4: values = values.exp(approx=True)  # \\xb5, and a backslash \\"}
    assert "\033" not in out and "loc(" not in out


def test_piped_ptx_assembles_to_the_same_instructions(command, write, tmp_path):
    _, piped, _ = command("inspect", write(KERNEL), "--stage", "ptx")
    names = {}
    exec((tmp_path / "k.py").read_text(), names)
    (kernel,) = mgpu.compile(names["kernel"], np.zeros(512, np.float32), target=mgpu.current_target().name)
    again = assembler.disassemble(assembler.assemble(piped, TARGETS[kernel.target]).cubin)
    assert re.findall(r"/\*\w+\*/.*", again) == re.findall(r"/\*\w+\*/.*", kernel.sass) != []


def test_a_terminal_gets_colours(command, write, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("NO_COLOR", raising=False)
    assert re.search(r"\033\[\d+mMUFU.EX2\033", command("inspect", write(KERNEL), "--stage", "sass")[1])


def test_code_that_ptxas_refuses_can_still_be_read(command, write):
    subject = write("""
        from mgpu.ir import ptx
        def body(ctx, scratch): ptx.emit("nonsense;")
        kernel = mgpu.as_gpu_kernel(body, (1, 1, 1), (32, 1, 1), (), (), ())
    """)
    assert "nonsense;" in command("inspect", subject, "--stage", "ptx")[1]
    status, _, error = command("inspect", subject)
    assert status == 1 and "k.py:3: ptxas refuses" in error


def test_one_of_several_kernels(command, write):
    subject = write(KERNEL + "    both = lambda x: mgpu.ops.softmax(kernel(kernel(x)))\n") + ":both"
    titles = re.findall(
        r"^// (\w+) for \w+ (.*)", command("inspect", subject, "--args", "f32:512", "--stage", "mlir")[1], re.M
    )
    assert [place for _, place in titles] == ["(kernel 1 of 2)", "(kernel 2 of 2)"]
    _, out, _ = command("inspect", subject, "--args", "f32[512]", "--stage", "mlir", "--kernel", 2)
    assert out.startswith(f"// {titles[1][0]} ") and "body" not in out
    _, out, _ = command("inspect", subject, "--args", "f32:512", "--explain", "--kernel", 1)
    assert out.count("no tile-level ops") == 1 and "softmax" not in out
    assert "this call has 2" in command("inspect", subject, "--args", "f32:512", "--kernel", 3)[2]


def test_tensor_core_instructions_belong_to_the_line_that_multiplies(command):
    matrices = ("--args", "bf16:256x512", "bf16:512x256", "--stage", "sass", "--target")
    for target, call in (("h100", "mgpu.wgmma("), ("b200", "tcgen05.mma(")):
        stretches = command("inspect", "mgpu.ops:matmul", *matrices, target)[1].split("// ")
        products = [text.split("\n")[0] for text in stretches if re.search(r"\wMMA[. ]", text)]
        assert products and all(call in line for line in products)
