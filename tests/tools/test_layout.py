import re
from xml.etree import ElementTree

import numpy as np
import pytest
from PIL import Image

from mgpu import layouts
from mgpu.layouts.matrices import M8N8
from mgpu.layouts.naming import NAMED

RAGGED = layouts.from_function((5,), lambda i: (40 + i % 3, i // 3))


def cells(panel):
    return [cell for row in panel.rows for cell in row for _ in range(cell.span)]


@pytest.mark.parametrize("layout", [*NAMED.values(), RAGGED, layouts.coalesced_layout((3, 4, 6), 16, range(16, 64))])
def test_each_cell_names_a_holder_of_its_element(layout):
    bound = layout.bind(layout.least_shape)
    drawn = cells(layouts.draw(layout).panels[0])
    assert len(drawn) == bound.size
    for flat, cell in enumerate(drawn):
        thread, *slots = map(int, re.split("[:-]", cell.text))
        assert flat in bound.table[bound.threads.members.index(thread), slots[0] : slots[-1] + 1]


def test_a_notebook_gets_svg():
    texts = [node.text for node in ElementTree.fromstring(layouts.WGMMA_LAYOUT._repr_svg_()).iter()]
    assert "WGMMA_LAYOUT, 64x8" in texts and "127:2-3" in texts


@pytest.mark.parametrize("matrices", [(), (M8N8,)])
@pytest.mark.parametrize("swizzle, bits", [(16, 8), (16, 16), (16, 64), (64, 16), (128, 16), (128, 32)])
def test_the_passes_drawn_are_those_of_the_plan(swizzle, bits, matrices):
    layout, memory = layouts.WGMMA_LAYOUT.bind((64, 64)), layouts.Memory(((4096, 1),), bits, True, swizzle)
    plan = layouts.plan_transfer(layout, memory, matrices=matrices)
    passes, _ = layouts.draw_banks(layout, memory, plan).panels
    assert len(passes.rows) * len(plan.accesses) == plan.passes


def test_banks_with_and_without_a_swizzle(command):
    assert "with 4-way bank conflicts" in command("layout", "wgmma", "--shape", "64x64", "--banks")[1]
    _, out, _ = command("layout", "wgmma", "--swizzle", 128, "--store", "--target", "h100")
    assert "4 stmatrix in 16 passes, with no bank conflicts" in out
    assert re.search(r"^ 1 +4-7 +0-3 +12-15 +8-11 ", out, re.M)
    assert "16 stores of 32 bits" in command("layout", "wgmma", "--swizzle", 128, "--store", "--target", "a100")[1]


def test_conversions(command):
    _, out, _ = command("layout", "wgmma_upcast_2x", "WGMMA_LAYOUT", "--shape", "64x64")
    assert "8 shuffles" in out and "v3 = v2 of lane ^ 1" in out and "2>3" in out
    _, out, _ = command("layout", "wgmma", "strided:4", "--shape", "64x64", "--dtype", "f32", "--scratch", 8192)
    assert "8,192 bytes of shared memory" in out and "in 2 rounds" in out


def test_files_and_a_layout_of_ones_own(command, write, tmp_path):
    subject = write("\nrows = mgpu.layouts.from_function((2, 4), lambda i, j: (j, i))") + ":rows"
    assert re.search(r"^1 +0:1 +1:1 +2:1 +3:1", command("layout", subject)[1], re.M)
    assert re.search(r"^1 +0:1 +1:1", command("layout", "k.py")[1], re.M)
    assert command("layout", subject, "-o", "a.SVG")[0] == command("layout", subject, "-o", "a.png")[0] == 0
    width = int(ElementTree.parse(tmp_path / "a.SVG").getroot().get("width"))
    pixels = np.asarray(Image.open(tmp_path / "a.png"))
    assert pixels.shape[1] == 2 * width and (pixels[..., 0] < pixels[..., 2]).any()


def test_every_listed_name_draws_and_large_shapes_are_cropped(command):
    for name in re.findall(r"^\w+(?=[ [])", command("layout")[1], re.M):
        assert command("layout", name, "--shape", "128x128", "-o", "a.svg")[0] == 0, name
    assert "Only the first 128 rows and 128 columns" in command("layout", "splat", "--shape", "999999x999999")[1]
