"""The page of `mgpu inspect --html`, in Chromium."""

import os
import shutil

import pytest

HOSTILE = """</script><script>document.title="broken"</script><img src=x onerror='alert(1)'> $title &amp;"""
PROGRAM = f"""
    def body(ctx, x, out, scratch):
        values = mgpu.FragmentedArray.load_strided(x)
        values = values.exp(approx=True)  # {HOSTILE}
        mgpu.debug_print({HOSTILE!r})
        values.store_untiled(out)

    x = np.zeros(2048, np.float32)
    first = mgpu.as_gpu_kernel(body, (1, 1, 1), (128, 1, 1), x, x, {{{HOSTILE!r}: x}}, kernel_name={HOSTILE!r})
    def both(x):
        return mgpu.ops.softmax(first(x))
"""


@pytest.fixture
def browser():
    webdriver = pytest.importorskip("selenium.webdriver")
    program, driver = shutil.which("chromium") or shutil.which("google-chrome"), shutil.which("chromedriver")
    if not (program and driver):
        pytest.skip("needs chromium and chromedriver on PATH")
    options = webdriver.ChromeOptions()
    options.binary_location = program
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update"
    for flag in [*flags.split(), "disable-sync", "window-size=1600,500", *["no-sandbox"] * (os.geteuid() == 0)]:
        options.add_argument(f"--{flag}")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as chrome:
        yield chrome


def test_choosing_a_line_marks_its_counterparts_and_text_stays_text(command, write, tmp_path, browser):
    from selenium.webdriver import ActionChains, Keys
    from selenium.webdriver.support.select import Select
    from selenium.webdriver.support.wait import WebDriverWait

    def find(selector):
        return browser.find_elements("css selector", selector)

    def marked(stage):
        blocks = find(f'article:not([hidden]) [data-stage="{stage}"] .chosen')
        return "\n".join(block.get_attribute("textContent") for block in blocks)

    def is_in_view(block):
        pane = block.find_element("xpath", "..")
        return WebDriverWait(browser, 10).until(lambda _: 0 <= block.rect["y"] - pane.rect["y"] < pane.rect["height"])

    assert command("inspect", write(PROGRAM, "<b>'\".py") + ":both", "--args", "f32:2048", "--html")[0] == 0
    browser.get((tmp_path / "both.html").as_uri())
    picker = Select(find("select")[0])
    assert browser.title == "mgpu: both(float32[2048])" and picker.first_selected_option.text.startswith(HOSTILE)
    assert len(find("script")) == 1 and not find("img, link, [src]") and find("h3")[0].text == "<b>'\".py"
    find("summary")[0].click()
    assert "<img src=x" in find("table")[0].text
    find("summary")[0].click()

    next(line for line in find('[data-stage="python"] [data-line]') if "values.exp" in line.text).click()
    assert HOSTILE in marked("python") and "ex2.approx" in marked("ptx") and "MUFU.EX2" in marked("sass")
    assert marked("mlir") and "LDG" not in marked("sass")

    store = find('article:not([hidden]) [data-stage="ptx"] [data-line]')[-1]
    store.click()
    assert "store_untiled" in marked("python") and "STG" in marked("sass") and "MUFU" not in marked("sass")
    assert is_in_view(find('[data-stage="mlir"] .chosen')[0]) and is_in_view(find('[data-stage="sass"] .chosen')[0])
    ActionChains(browser).send_keys(Keys.ARROW_UP).perform()
    assert "debug_print" in marked("python") and "vprintf" in marked("ptx")
    next(line for line in find('[data-stage="python"] [data-line]') if "store_untiled" in line.text).click()
    button = find('[data-stage="sass"] button')[0]
    button.click()
    assert button.text.startswith("2 of ") and is_in_view(find('[data-stage="sass"] .chosen')[1])

    assert not find('[data-stage="llvm"]')[0].is_displayed()
    find('input[value="llvm"]')[0].click()
    assert is_in_view(find('[data-stage="llvm"] .chosen')[0])
    picker.select_by_index(1)
    assert [kernel.is_displayed() for kernel in find("article")] == [False, True]
    assert browser.get_log("browser") == []
