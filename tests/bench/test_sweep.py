import pytest
import sweep
import sweep_cases

from opgen.inspection import h100, signatures
from opgen.specs.activations import glu


def test_every_family_binds():
    for family in (*sweep_cases.library(), *sweep_cases.examples()):
        bound = signatures.bind(family.op, family.at(23, family.widths[1]))
        assert any(size % 23 == 0 for shape in bound.match.port_shapes for size in shape), family


def test_a_cell_is_the_estimate_over_the_time_of_the_arrays_and_a_launch():
    (family,) = (family for family in sweep_cases.library() if family.op is glu)
    forward, backward = sweep.measure(family._replace(widths=(4096,)), [65536])
    size = 2 * 65536 * 4096
    assert (forward.least_bytes, backward.least_bytes) == (3 * size, 5 * size)
    assert forward.bound == pytest.approx(3 * size / h100.MEMORY_BYTES_PER_SECOND + h100.LAUNCH)
    cost = glu.specialize(**family.at(65536, 4096)).cost()
    assert forward.seconds + backward.seconds == pytest.approx(cost.seconds)
    assert "2 within 2.5" in sweep.section([forward, backward])["sweep"]
    slow = backward._replace(seconds=3 * backward.bound)
    assert "| 1 | 65,536 × 4,096, backward | 3.0 | memory |" in sweep.section([forward, slow])["sweep"]


def test_a_run_draws_the_map_and_rewrites_the_page(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("<!-- sweep -->\n<!-- end -->")
    sweep.main(["^dropout", "--out", str(tmp_path / "out"), "--docs", str(page)])
    assert "are estimated within" in page.read_text("utf-8")
    assert "with no GPU" in (tmp_path / "sweep.svg").read_text("utf-8")
