import jax
import numpy as np
import pytest

from mgpu.tools import spelling
from mgpu.tools.subject import arguments

KERNEL = """
    def body(ctx, x, out, scratch):
        mgpu.FragmentedArray.load_strided(x).store_untiled(out)

    def copy(x):
        return mgpu.as_gpu_kernel(body, (1, 1, 1), (128, 1, 1), x, x, ())(x)

    def plain(x):
        return x + 1

    size = 128
"""


@pytest.mark.parametrize("text", ["64x32", "64X32", "64,32", "(64, 32)", "[64,32]", " 64 x 32 ", "64×32", "64 32"])
def test_shapes(text):
    assert spelling.shape(text) == (64, 32)


@pytest.mark.parametrize(
    "text", ["sm_90a", "SM90a", "sm_90", "h100", "NVIDIA H100 80GB HBM3", "H200-SXM", "9.0", "compute_90", "Hopper"]
)
def test_targets(text):
    assert spelling.target(text) == "sm_90a"


@pytest.mark.parametrize(
    "text, name, value", [("axis = 1", "axis", 1), ("mode=a=b", "mode", "a=b"), ("odd={[]}", "odd", "{[]}")]
)
def test_keywords(text, name, value):
    assert arguments.parse(text) == (name, value)


def test_random_inputs_stay_inside_their_type():
    shapes = [jax.ShapeDtypeStruct((4096,), spelling.dtype(name)) for name in ("i4", "i8", "i32", "e8m0")]
    nibbles, small, wide, scales = (x.astype(np.float64) for x in arguments.generated(shapes, 0, 10**12))
    assert [(x.min(), x.max()) for x in (nibbles, small)] == [(0, 7), (0, 127)]
    assert wide.min() >= 0 and wide.max() > 2**30 and (scales > 0).all()


@pytest.mark.parametrize(
    "line, complaint",
    [
        ("inspcet k.py", "no command 'inspcet'. Did you mean inspect?"),
        ("inspect kernel.py:copy", "There is no file kernel.py. Did you mean kernels.py?"),
        ("inspect ./kernels:copy", "Did you mean kernels.py?"),
        ("inspect kernels.py copy", "'copy' is one argument too many. See `mgpu inspect --help`"),
        ("inspect kernels:copy", "needs arguments"),
        ("inspect kernelz:copy", "Importing kernelz failed: ModuleNotFoundError: No module named 'kernelz'"),
        ("inspect .:copy", "is a folder"),
        ("inspect kernels.py", "the file builds no kernel of it"),
        ("inspect mgpu.ops", "Name a kernel or a function, as in mgpu.ops:"),
        ("inspect kernels.py:cpoy", "has no 'cpoy'. Did you mean copy?"),
        ("inspect kernels.py:size", "size is of type int"),
        ("inspect kernels.py:body", "body is a kernel's body"),
        ("inspect kernels.py:copy", "copy needs arguments"),
        ("inspect kernels.py:copy --args 64x32", "such as f32:64x32"),
        ("inspect kernels.py:copy --args f32:99999999999999999999", "is too large"),
        ("inspect kernels.py:copy --args bf61:128", "no dtype 'bf61'. Did you mean bf16?"),
        ("inspect kernels.py:copy --args f32:128 f32:128", "takes 1 positional argument but 2"),
        ("inspect kernels.py:copy --args f32:128 --target sm_91a", "no target 'sm_91a'. Did you mean sm_90a?"),
        ("inspect kernels.py:copy --args f32:128 --stage ptxx", "no stage 'ptxx'. Did you mean ptx?"),
        ("inspect kernels.py:copy --args f32:128 --html no/page.html", "there is no folder no"),
        ("inspect kernels.py:copy --args f32:128 --html kernels.py", "must end in .html"),
        ("inspect kernels.py:copy --tagret h100", "no option --tagret. Did you mean --target?"),
        ("inspect kernels.py:plain --args f32:4", "calls no mgpu kernel"),
        ("check kernels.py:plain --args f32:4", "calls no mgpu kernel"),
        ("check kernels.py:copy --args f32:9999999x9999999", "Use smaller ones"),
        ("check divides.py:f", "Importing divides.py failed: divides.py:2: ZeroDivisionError"),
        ("check syntax.py:f", "syntax.py:1: SyntaxError"),
        ("check exits.py:f", "exits.py:1: SystemExit: 0"),
        ("check long.py:f", "long.py:1: ValueError: first second"),
        ("check parses.py:f", "parses.py:1: JSONDecodeError"),
        ("check kernels.py:copy --schedules 0", "--schedules: '0' is not a positive integer"),
        ("timeline kernels.py:copy --json kernels.py", "kernels.py would be overwritten"),
        ("bench matmul --json kernels.py", "kernels.py would be overwritten"),
        ("check wide.py:f", "Save it as UTF-8"),
        ("layout WGMA_LAYOUT", "Did you mean WGMMA_LAYOUT?"),
        ("layout kernels.py:rows", "has no layout 'rows'"),
        ("layout -o a.svg", "Name a layout to draw"),
        ("layout wgmma --shape 64x0", "'64x0' is not a shape"),
        ("layout wgmma --shape 60x32", "multiples of 64x8"),
        ("layout wgmma --shape 64000000x64000000", "the limit is"),
        ("layout wgmma -o a.jpg", "must end in .svg or .png"),
        ("layout wgmma --shape 64x32 --swizzle 128", "needs a multiple of 8x64"),
        ("layout strided", "needs a shape"),
        ("bench matmull", "Did you mean matmul?"),
    ],
)
def test_one_clear_line(command, write, tmp_path, line, complaint):
    write(KERNEL, "kernels.py")
    write("\n1 / 0", "divides.py")
    programs = {"syntax": "def f(:", "exits": "raise SystemExit(0)", "long": "raise ValueError('first\\nsecond')"}
    programs["parses"] = "import json; json.loads('')"
    for name, text in programs.items():
        (tmp_path / f"{name}.py").write_text(text)
    (tmp_path / "wide.py").write_text("f = 1", encoding="utf-16")
    status, out, error = command(*line.split())
    assert status and not out and complaint in error and error.count("\n") == 1


@pytest.mark.parametrize("encoding, ending", [("utf-8-sig", "\r\n"), ("latin-1", "\n"), ("utf-8", "\r")])
def test_files_as_people_save_them(command, write, tmp_path, encoding, ending):
    folder = tmp_path / "my kernels" / "a:b"
    folder.mkdir(parents=True)
    (folder / "neighbour_of_k.py").write_text("")
    text = (tmp_path / write(KERNEL)).read_text().replace("(out)", "(out)  # é") + "import neighbour_of_k\n"
    text = "# coding: latin-1\n" * (encoding == "latin-1") + text
    (folder / "random.py").write_bytes(text.replace("\n", ending).encode(encoding))
    status, out, _ = command("inspect", folder / "random.py::copy", "--args", "float32[128]", "--stage", "mlir")
    assert status == 0 and ".store_untiled(out)  # \\xe9\n" in out


def test_a_file_in_a_package(command, write, tmp_path):
    (tmp_path / "my_package").mkdir()
    write(KERNEL, "my_package/__init__.py")
    subject = write("\nfrom . import copy\ndef run(): return copy(np.zeros(128, np.float32))", "my_package/use.py")
    assert command("check", subject)[0] == 0


def test_a_script_that_exits_with_its_result(command, write):
    ending = """
    if "__main__" == __name__:
        raise SystemExit(copy(np.zeros(128, np.float32)) is None)
    """
    subject = write(KERNEL + ending)
    assert command("inspect", subject + ":copy", "--stage", "mlir")[0] == 0
    assert "plain needs arguments" in command("inspect", subject + ":plain")[2]
