"""`make gpu-check` without a GPU: its steps, its report, and a rehearsal on the stand-in."""

import os
import re
import subprocess
import sys
import time
from pathlib import Path

import gpu_check
import layers
import peers
import pytest
import steps
import suite
import time_case
from steps import Step


def outcome(folder, code, limit=60, success="done", **fields):
    step = Step("a step", [sys.executable, "-S", "-c", code], success, **fields)
    return steps.run(step, time.monotonic() + limit, folder, os.environ, folder)


@pytest.mark.parametrize(
    ("code", "status", "notes"),
    [
        ("print('done')", "ok", []),
        ("print('done'); raise SystemExit('why')", "FAILED: exit status 1", ["done", "why"]),
        ("import os; print('done'); os.kill(os.getpid(), 9)", "FAILED: exit status -9", ["done"]),
        ("pass", "FAILED: it ended without doing its work", []),
        ("raise SystemExit('==== Error: Device not supported.')", "skipped: Error: Device not supported.", ()),
        ("print('SKIPPED a: b\\n2 skipped in 0.1s')", "skipped (2 skipped)", ["SKIPPED a: b"]),
    ],
)
def test_what_came_of_a_step(code, status, notes, tmp_path):
    assert outcome(tmp_path, code, refusal="Device not supported")[1:3] == (status, notes)


def test_a_step_that_cannot_start(tmp_path):
    assert outcome(tmp_path, "pass", missing="a tool").status == "skipped: it needs a tool"
    assert outcome(tmp_path, "pass", limit=0).status == "FAILED: no time was left to start it"


def test_a_step_that_hangs_is_stopped_with_its_children(tmp_path, monkeypatch):
    monkeypatch.setattr(steps, "GRACE", 0.1)
    code = "import os, signal, time; signal.signal(2, signal.SIG_IGN); os.fork() or print(os.getpid()); time.sleep(60)"
    found = outcome(tmp_path, code, limit=1)
    assert found.status == "FAILED: stopped after 1 s"
    time.sleep(0.2)
    child = Path("/proc", found.output.strip(), "status")
    assert not child.exists() or "zombie" in child.read_text()


def test_the_tables_name_real_files_and_cases_and_the_run_ends_within_8_minutes():
    assert gpu_check.CHECKS_END < gpu_check.TIMINGS_END < 480 - 2 * steps.GRACE
    paths = [word for _, _, words in gpu_check.TESTS for word in words if word.startswith("tests/")]
    assert all((gpu_check.ROOT / path).exists() for path in paths)
    assert set(gpu_check.TIMED) <= set(map(str, suite.select()))
    assert sorted(name for names in gpu_check.LAYERS for name in names) == sorted(layers.LAYERS)


def test_with_no_gpu_it_says_so_in_one_line(tmp_path):
    environment = {"PATH": os.environ["PATH"], "CUDA_VISIBLE_DEVICES": ""}
    command = ["make", "-sC", gpu_check.ROOT, "gpu-check", f"PYTHON={sys.executable} -S", f"REPORT={tmp_path}/out"]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    said = [line for line in (result.stdout + result.stderr).splitlines() if not line.startswith("make: ***")]
    assert result.returncode and said == ["There is no GPU here. `make test` and `make bench` need none."]


def test_the_copy_of_the_checkout_is_the_whole_package(tmp_path):
    gpu_check.lay_out(tmp_path)
    code = "import opgen.generated, opgen.specs, opgen.templates as t; print(opgen.generated.__file__, t.__file__)"
    found = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert [Path(file).parents[1] for file in found.stdout.split()] == [tmp_path / "opgen"] * 2


def test_a_rehearsal_goes_on_after_a_failure_and_ends_with_one_report(tmp_path, monkeypatch, capsys):
    (tmp_path / "optional").mkdir()
    (tmp_path / "optional/liger_kernel.py").write_text("raise ModuleNotFoundError(name='liger_kernel')")
    files = {
        "test_file.py": "import liger_kernel",
        "test_broken.py": "import a_typo",
        "test_mixed.py": "def test_a(): import liger_kernel\ndef test_b(): assert False\ndef test_c(): pass",
    }
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    sanitizer = tmp_path / "optional/compute-sanitizer"
    sanitizer.write_text("#!/bin/sh\necho '========= Error: Device not supported. Please refer to the manual'; exit 1")
    sanitizer.chmod(0o755)
    monkeypatch.setenv("PATH", str(sanitizer.parent), os.pathsep)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "optional"))
    tests = [("some", [], [str(tmp_path)]), ("others", ["not_installed"], [])]
    monkeypatch.setattr(gpu_check, "TESTS", tests)
    monkeypatch.setattr(gpu_check, "TIMED", ["router_weights 8 bfloat16"])
    monkeypatch.setattr(gpu_check, "LAYERS", [["gated_mlp", "attention 64"]])
    with pytest.raises(SystemExit, match="True"):
        gpu_check.main(["--rehearse", "--out", str(tmp_path / "out")])
    report = (tmp_path / "out/report.md").read_text()
    assert report in capsys.readouterr().out
    for text in (
        "the stand-in driver",
        "tests: some: FAILED: exit status 1 (1 failed, 1 passed, 2 skipped, 1 error)",
        "test_file.py needs liger_kernel",
        "test_mixed.py::test_a needs liger_kernel",
        "tests: others: skipped: it needs not_installed",
        "racecheck: skipped: Error: Device not supported",
        "| router_weights 8 bfloat16 backward |",
        "| gated_mlp, both directions ",
        "| attention 64, backward ",
        "| FlashAttention-2 ",
        "SKIPPED FlexAttention on attention 64",
        "Steps: 2 passed, 1 failed, 3 skipped",
    ):
        assert text in report
    assert len(re.findall(r"\d \([+-]\d+%\)", report)) == 5  # an estimate in each row


def test_a_missing_peer_is_skipped_and_a_wrong_one_fails(monkeypatch, capsys):
    def missing(*_):
        import not_installed  # noqa: F401

    def wrong(case, inputs, cotangents, device):
        return peers.plain_router.contender(case, [-inputs[0], inputs[1]], cotangents, device)

    case = suite.Entry.case
    monkeypatch.setattr(suite.Entry, "case", lambda entry, rows: case(entry, 8))
    monkeypatch.setattr(time_case.timing, "REPEATS", 1)
    monkeypatch.setattr(peers, "of", lambda op: {"A": missing, "B": wrong, "C": peers.plain_router.contender})
    with pytest.raises(SystemExit, match="True"):
        time_case.main(["router_weights 8 bfloat16"])
    output = capsys.readouterr().out
    assert "SKIPPED A: No module named 'not_installed'" in output and "FAILED B: UnusableError" in output
    assert '"C"' in output and '"B"' not in output
