"""The page of an op, read as a browser's parser would. `test_page_in_chromium.py` has its behaviour."""

import re
from html.parser import HTMLParser
from typing import Annotated
from xml.etree import ElementTree

import pytest
import sympy

import opgen as og
from opgen.autodiff.mathml import mathml
from opgen.specs.linear_losses import linear_cross_entropy
from opgen.specs.recurrent import gru

Row = Annotated[og.Float, "... feature"]
MARKUP = "</script><img src=x onerror=alert(1)>&amp;"


class Page(HTMLParser):
    """A tree of the page. Every element must be closed, in order."""

    def __init__(self, text):
        super().__init__()
        self.builder = ElementTree.TreeBuilder()
        self.feed(text)
        self.root = self.builder.close()

    def handle_starttag(self, tag, attributes):
        self.builder.start(tag, dict(attributes))
        if tag == "meta":
            self.builder.end(tag)

    def handle_endtag(self, tag):
        assert self.builder.end(tag).tag == tag

    def handle_data(self, data):
        self.builder.data(data)

    def texts(self, path):
        return [text(element) for element in self.root.findall(path)]

    def marked(self, line, part):
        (row,) = (row for row in self.root.findall(".//*[@data-statement]") if line in text(row))
        linked = self.root.findall(f".//*[@id='{part}']//*[@data-from]")
        return [text(element) for element in linked if row.get("data-statement") in element.get("data-from").split()]


def text(element):
    return "".join(element.itertext()).strip()


def squash(y):
    return og.tanh(y)


@og.op(examples=[{"feature": 2048}])
def unit(
    x: Row,
    gain: Annotated[og.Float, "feature"],
    *,
    doubled: og.Comptime[bool] = False,
) -> Row:
    og.require(og.all(gain < 99, "feature"))
    length = og.sqrt(
        og.sum(x * x, "feature"),
    )
    if doubled:
        length = length * 2
    bent = squash(x / length)
    return bent * gain


@pytest.fixture(scope="module")
def page():
    return Page(unit.specialize().html(rows=1024))


def test_it_holds_the_spec_its_helpers_and_the_whole_source(page):
    spec = page.texts(".//*[@id='spec']//code")
    assert "bent = squash(x / length)" in spec and "return og.tanh(y)" in spec
    source = unit.specialize().source
    assert page.texts(".//*[@id='cuda']//code") == [line.strip() for line in source.split("\n")]


def test_a_line_marks_its_named_and_unnamed_values_and_no_others(page):
    cuda = page.marked("length = og.sqrt", "cuda")
    assert any("sqrt" in line for line in cuda) and any("x[i] * x[i]" in line for line in cuda)
    assert any("_reduce<Sum" in line for line in cuda)
    assert not any(re.search("tanh|threadIdx.x \\*|load_vector", line) for line in cuda)
    assert cuda == page.marked('og.sum(x * x, "feature")', "cuda")
    assert page.marked("length = og.sqrt", "formulas")[0].startswith("length=∑")


def test_a_helper_and_its_call_both_lead_to_its_code(page):
    for line in ("return og.tanh(y)", "bent = squash"):
        assert any("tanh" in each for each in page.marked(line, "cuda"))


def test_a_parameter_marks_its_gradient_and_a_requirement_its_condition(page):
    assert any(each.startswith("dgain=") for each in page.marked("gain: Annotated", "formulas"))
    assert any(each.startswith("dgain: float32[2048]") for each in page.marked("gain: Annotated", "plan"))
    assert page.marked("og.require", "formulas") == ["⋀feature(gain<99)"]
    assert any("99" in each for each in page.marked("og.require", "cuda"))


def test_a_line_that_did_not_run_cannot_be_chosen(page):
    assert "length = length * 2" not in page.texts(".//*[@data-statement]")


def test_the_plan_has_each_launch_with_its_bytes_and_an_estimate(page):
    cost = unit.specialize().cost(rows=1024)
    heads = page.texts(".//*[@class='step']/h4")
    assert [head.partition(" ≈ ")[0] for head in heads] == [step.name for step in cost.steps]
    assert all(re.search(r"≈ [\d.]+ µs", head) for head in heads)
    assert "float32 · 8 MiB" in page.texts(".//svg//text")


@pytest.mark.parametrize(
    ("op", "signature", "repeats"),
    [
        (linear_cross_entropy, {"x": "bf16[65536, 64]", "weight": "bf16[32768, 64]"}, r"For each of \d+ chunks"),
        (gru, {"hidden": 512, "gates": 1536}, "At each of 8 steps"),
    ],
)
def test_loops_and_products_are_drawn_with_their_times(op, signature, repeats):
    page = Page(op.specialize(**signature).html())
    assert re.match(repeats, page.texts(".//*[@class='repeat']/h4")[0])
    heads = page.texts(".//*[@class='step']/h4")
    assert any(head.startswith("cuBLAS") for head in heads) and all("≈" in head for head in heads)


def test_it_needs_no_network(page):
    assert not [element for element in page.root.iter() if {"src", "href"} & set(element.attrib)]
    assert not re.search(r"url\(|@import|https?:", "".join(page.texts(".//style") + page.texts(".//script")))


def test_names_and_docstrings_stay_text():
    @og.op
    def mixed(parts: dict[str, Row], *, label: og.Comptime[str] = MARKUP) -> Row:
        """</code><img src=x onerror=alert(2)>"""
        return parts[MARKUP] * parts[MARKUP]

    mixed._spec.name = "<img src=x>"
    page = Page(mixed.specialize(parts={MARKUP: "f32[4, 8]"}).html())
    assert not page.root.findall(".//img") and len(page.root.findall(".//script")) == 1
    assert '"""</code><img src=x onerror=alert(2)>"""' in page.texts(".//code")
    for path in (".//header//code", ".//mi", ".//svg//title"):
        assert any(MARKUP in each for each in page.texts(path)), path


def test_a_spec_with_no_source_has_the_other_parts():
    scope = {"og": og, "Row": Row}
    exec("@og.op\ndef twice(x: Row) -> Row:\n    y = x * 2\n    return y", scope)
    page = Page(scope["twice"].specialize().html())
    assert "does not have this spec's source" in page.texts(".//*[@id='spec']")[0]
    assert page.texts(".//math")[0] == "y=2·x"


def test_a_notebook_gets_the_page_in_a_frame_of_its_own():
    frame = Page(unit.specialize()._repr_html_()).root
    assert (frame.tag, len(frame), frame.get("sandbox")) == ("iframe", 0, "allow-scripts")
    assert frame.get("srcdoc") == unit.specialize().html()


def test_the_command_writes_the_page(opgen, write, scratch):
    opgen("show", write(), "--html", "page.html")
    assert Page((scratch / "page.html").read_text("utf-8")).texts(".//h1") == ["scaled"]
    assert "different views" in opgen("show", "spec.py", "--html", "other.html", "--math", status=2).output
    assert "No such file" in opgen("show", "spec.py", "--html", "missing/page.html", status=2).output


def test_formulas_are_bracketed_where_they_could_be_misread():
    @og.op
    def nested(x: Annotated[Row, og.Frozen]) -> Row:
        return og.sum(x + 1, "feature") * x - (x - 1) * -2.5

    (formula,) = nested.specialize(feature=8).formulas.sections["forward"][-1:]
    assert re.sub("<[^>]*>", "", mathml(formula[1])) == "(∑feature(x+1))·x+2.5·(x−1)"
    a, b = sympy.symbols("a b")
    assert re.sub("<(?!/?mfrac)[^>]*>", "", mathml(-a / (a + b))) == "−<mfrac>aa+b</mfrac>"
