"""The page in a real browser. It needs Chromium on PATH and Playwright: `make browser-check`."""

import re
import shutil

import pytest

from opgen.specs.norms import layer_norm

sync_api = pytest.importorskip("playwright.sync_api")
pytestmark = pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")

OFFLINE = "--disable-gpu --disable-quic --disable-background-networking --disable-component-update --disable-sync"


@pytest.fixture(scope="module")
def browser():
    with sync_api.sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=OFFLINE.split())


@pytest.fixture(scope="module")
def norm():
    return layer_norm.specialize()


@pytest.fixture
def show(browser):
    """Opens a text. The page must make no request and report no error."""
    faults = []

    def show(text, width=1500, **options):
        page = browser.new_page(viewport={"width": width, "height": 700}, **options)
        for event in ("request", "pageerror", "console"):
            page.on(event, lambda fault: faults.append(fault))
        page.set_content(text)
        return page

    yield show
    assert not faults


def marked(page, part):
    return [text.strip() for text in page.locator(f"#{part} .marked").all_text_contents()]


def in_view(page, selector):
    inner, outer = (page.locator(each).first.bounding_box() for each in (selector, "#cuda .pane"))
    return outer["y"] <= inner["y"] < outer["y"] + outer["height"]


def test_a_click_marks_both_ways(show, norm):
    page = show(norm.html())
    page.locator("#spec .line", has_text="rstd = og.rsqrt").click()
    assert marked(page, "formulas")[0].startswith("rstd=")
    assert any("rsqrtf" in line for line in marked(page, "cuda"))
    page.locator("#cuda .line", has_text="centered[i] * centered[i]").first.click()
    assert [line.split()[0] for line in marked(page, "spec")] == ["variance"]
    assert not any("rsqrtf" in line for line in marked(page, "cuda"))


def test_the_keyboard_is_enough(show, norm):
    page = show(norm.html())
    for key in ("Tab", "Enter"):
        page.keyboard.press(key)
    assert marked(page, "spec")[0].startswith("x: Annotated")
    for key in ("End", "ArrowUp", "ArrowUp", "ArrowDown"):
        page.keyboard.press(key)
    assert page.locator("[aria-pressed=true]").text_content().split()[0] == "y"
    assert in_view(page, "#cuda .marked")
    page.keyboard.press("Shift+N")
    assert not in_view(page, "#cuda .marked") and in_view(page, "#cuda .marked >> nth=-1")
    page.keyboard.press("Escape")
    assert not page.locator(".marked").count()
    for key in ("Tab", "Tab", "Tab", "Enter"):  # the formulas, the plan, and its first kernel
        page.keyboard.press(key)
    assert in_view(page, "[data-head=layer_norm_forward]")


def luminance(color):
    parts = [int(part) / 255 for part in re.findall(r"\d+", color)[:3]]
    linear = [part / 12.92 if part <= 0.04045 else ((part + 0.055) / 1.055) ** 2.4 for part in parts]
    return sum(weight * part for weight, part in zip((0.2126, 0.7152, 0.0722), linear))


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_text_has_contrast_on_the_page_and_on_a_mark(show, norm, scheme):
    page = show(norm.html(), color_scheme=scheme)
    page.locator("[data-statement]").last.click()
    style = "(all, name) => [...new Set(all.map((each) => getComputedStyle(each)[name]))]"
    inks = page.locator("main :is(code, span, mi, h3, p, button)").evaluate_all(style, "color")
    papers = page.locator("section, .line.marked").evaluate_all(style, "backgroundColor")
    assert {luminance(paper) < 0.5 for paper in papers} == {scheme == "dark"}
    pairs = [sorted((luminance(ink) + 0.05, luminance(paper) + 0.05)) for ink in inks for paper in papers]
    assert min(high / low for low, high in pairs) >= 4.5


@pytest.mark.parametrize(("width", "columns"), [(340, 1), (900, 2), (1500, 3)])
def test_the_parts_fit_the_screen(show, norm, width, columns):
    page = show(norm.html(), width)
    boxes = [section.bounding_box() for section in page.locator("section").all()]
    assert len({box["x"] for box in boxes}) == columns and all(box["height"] > 150 for box in boxes)
    assert page.evaluate("document.documentElement.scrollWidth") == width


def test_two_views_in_a_notebook_leave_each_other_and_their_host_alone(show, norm):
    host = "<style>code { display: none }</style><h1 id=spec class=marked>Notebook</h1>"
    page = show(f"{host}<div>{norm._repr_html_()}</div><div>{norm._repr_html_()}</div>")
    first, second = (page.frame_locator("iframe").nth(number) for number in (0, 1))
    first.locator("#spec code", has_text="mean = og.mean").click()
    assert marked(first, "cuda") and not marked(second, "cuda")
    assert page.locator("h1").evaluate("(each) => [each.className, getComputedStyle(each).fontSize]") == [
        "marked",
        "32px",
    ]
