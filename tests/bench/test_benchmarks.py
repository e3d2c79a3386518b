"""Times here come from the stand-in driver where there is no GPU: they show that the path runs, and no speed."""

import dataclasses
import json
import shutil

import gpu_check
import peers
import pytest
import router
import run
import suite
from typer.testing import CliRunner

from opgen.bench import contenders, static, timing
from opgen.cli import app
from opgen.errors import CheckError
from opgen.ir.plan import Launch
from opgen.runtime.cuda import nvrtc

MOST_PER_BYTE = 0.30  # warp-instructions; with more, an H100 could not run a kernel at the speed of its memory


@pytest.mark.parametrize("entry", router.ENTRIES, ids=str)
def test_the_router_stays_within_the_instruction_budget(entry):
    for figures in static.measure(entry.case(), traffic=False).values():
        assert MOST_PER_BYTE / 10 < figures.per_byte <= MOST_PER_BYTE
        assert (figures.launches, figures.spill_bytes) == (1, 0)
    router.check_plain(entry)


@pytest.mark.parametrize("entry", suite.select(["^glu 14336 float32", "^layer_norm 16384 float32"]), ids=str)
def test_the_widest_rows_stay_within_the_instruction_budget(entry):
    for figures in static.measure(entry.case(), traffic=False).values():
        assert MOST_PER_BYTE / 20 < figures.per_byte <= MOST_PER_BYTE and figures.spill_bytes == 0


@pytest.mark.parametrize("entry", suite.select(["^glu 4096", "^dropout .*float32"]), ids=str)
@pytest.mark.parametrize("joined", [True, False])
def test_the_machine_code_keeps_every_access_at_128_bits(entry, joined, monkeypatch):
    if not joined:
        monkeypatch.setattr(Launch, "joined", lambda self, sizes, strides: sizes)
    for figures in static.measure(entry.case(), traffic=False).values():
        (kernel,) = figures.kernels
        assert (kernel.opcodes["LDG"] + kernel.opcodes["STG"]) * 32 * 16 == figures.bytes_ideal


@pytest.mark.parametrize(
    "entry", suite.select(["^(route|rope|dropout|adam_update|gru|layer_norm 768) .*float32"]), ids=str
)
def test_pytorch_computes_what_opgen_does_and_a_wrong_peer_is_refused(entry):
    case = entry.case()
    inputs, cotangents = case.draw(case.within(2**14))
    expected = contenders.own(case, inputs, cotangents, None).results()
    results = next(iter(peers.of(entry.name).values()))(case, inputs, cotangents, None).results()
    peers.compare(case, results, expected)
    with pytest.raises(peers.UnusableError, match="result 0 differs"):
        peers.compare(case, [1.1 * results[0], *results[1:]], expected)


@pytest.mark.parametrize("entry", suite.select(["^(adam_update|glu 4096|gru) .*float32"]), ids=str)
def test_the_assembler_spills_nothing_to_fit_another_block(entry):
    kernels = nvrtc.compile_source(entry.case().program.source, "sm_120").kernels  # where it is the most eager to
    assert {kernel.spill_bytes for kernel in kernels.values()} == {0}


def test_a_block_adds_up_its_sums_without_spilling():
    (entry,) = suite.select(["^layer_norm 1600 bfloat16"])  # 64 sums in each thread, and four terms for each
    assert [figures.spill_bytes for figures in static.measure(entry.case(), traffic=False).values()] == [0, 0]


def test_only_a_short_last_step_pays_for_bounds():
    (entry,) = suite.select(["^rms_norm 7168 bfloat16"])
    cases = (dataclasses.replace(entry, signature=entry.signature | {"feature": n}).case() for n in (7168, 8192))
    short, whole = (static.measure(case, traffic=False)["forward"].instructions for case in cases)
    assert short <= 1.15 * whole  # with a test in each of the four steps, it is 1.45


def test_wrong_results_are_not_measured(monkeypatch):
    own = contenders.own
    monkeypatch.setattr(contenders, "own", lambda *a: dataclasses.replace(own(*a), to_numpy=lambda x: x * 1.01))
    with pytest.raises(CheckError, match="differs from the reference"):
        contenders.check(router.ENTRIES[0].case(64), None)


@pytest.mark.parametrize("device", [True, False])
def test_the_command_times_only_on_a_device(device, tmp_path, monkeypatch):
    if not device:
        monkeypatch.setattr(timing, "device_name", lambda: None)
    words = ["router_weights", "expert=8", "slot=2", "--rows", "256", "--json", str(tmp_path / "f.json")]
    result = CliRunner().invoke(app, ["bench", *words], catch_exceptions=False)
    assert result.exit_code == 0 and ("nothing is timed" in result.output) != device
    forward, backward = json.loads((tmp_path / "f.json").read_text())["records"]
    assert (forward["bytes_ideal"], backward["bytes_ideal"]) == (256 * 32, 256 * 48)
    assert forward["bytes_over_ideal"] == 1
    (step,) = backward["estimated_steps"]
    assert step["seconds"] == backward["estimated_seconds"] and "Estimates for an H100" in result.output
    assert f"router_weights_backward: about {1e6 * step['seconds']:.3g} us, bound by launch" in result.output
    assert (backward["seconds"].get("opgen", 0) > 0) == device


def test_a_run_times_or_names_each_peer_and_rewrites_the_page(tmp_path):
    page = shutil.copy(gpu_check.ROOT / "docs" / "performance.md", tmp_path / "page.md")
    run.main(["^router_weights 8 bf", "--rows", "64", "--repeats", "1", "--out", str(tmp_path), "--docs", str(page)])
    report = json.loads((tmp_path / "bench.json").read_text())
    timed = set(report["records"][1]["seconds"])
    assert {"opgen", "plain"} <= timed
    assert timed | {reason.split()[0] for reason in report["skipped"]} == {"opgen", *peers.of("router_weights")}
    assert f"Microseconds on {report['device']}" in page.read_text() and "rms_norm 768" not in page.read_text()
    assert "share of copy bandwidth" in page.with_suffix(".svg").read_text()
