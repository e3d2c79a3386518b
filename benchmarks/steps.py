"""Runs a command until a deadline, and says what came of it. Only the standard library is used."""

import contextlib
import os
import re
import signal
import subprocess
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

GRACE = 5  # seconds after an interrupt, in which pytest prints what it has found so far
_MOST_NOTES = 25
_NOTE = re.compile(r"^(?:FAILED|ERROR|SKIPPED) .*|^=+ (?:ERROR|RACECHECK) SUMMARY.*", re.MULTILINE)
_COUNTS = re.compile(r"^(\d+ .*) in [\d.]+s|^(\d+ of \d+ passed)", re.MULTILINE)


_running: set[int] = set()  # process groups


class Step(NamedTuple):
    name: str
    command: Sequence[str]
    success: str  # a pattern that the output holds if the work was done
    missing: str = ""  # what the step needs and this machine lacks
    refusal: str = ""  # a pattern by which a tool says that it cannot work on this machine


class Outcome(NamedTuple):
    name: str
    status: str  # begins with "ok", "skipped" or "FAILED"
    notes: Sequence[str] = ()
    output: str = ""


def run(step: Step, deadline: float, folder: Path, environment: Mapping[str, str], logs: Path) -> Outcome:
    """`deadline` is a time of `time.monotonic`. The command runs in `folder`, and its output is kept in `logs`."""
    log = logs / (re.sub(r"\W+", "-", step.name) + ".log")
    log.unlink(missing_ok=True)
    if step.missing:
        return Outcome(step.name, f"skipped: it needs {step.missing}")
    if (limit := deadline - time.monotonic()) <= 0:
        return Outcome(step.name, "FAILED: no time was left to start it")
    try:
        code = _execute(step.command, limit, folder, environment, log)
    except OSError as error:
        return Outcome(step.name, f"FAILED: {error}")
    output = log.read_text("utf-8", "replace")
    if step.refusal and (refused := re.search(f".*(?:{step.refusal}).*", output)):
        return Outcome(step.name, f"skipped: {refused[0].strip('= ')}", (), output)
    notes = [re.sub(r"\[1\] \S*skip_missing.py:\d+: ", "", note.strip("= ")) for note in _NOTE.findall(output)]
    notes.sort(key=lambda note: note.startswith("SKIPPED"))
    counts = "".join([(), *_COUNTS.findall(output)][-1])
    if code is None:
        status = f"FAILED: stopped after {limit:.0f} s"
    elif code in (0, 5) and re.match(r"\d+ skipped", counts):  # pytest's status is 5 if it skips whole files only
        status = "skipped"
    elif code or not re.search(step.success, output, re.MULTILINE):
        status = f"FAILED: exit status {code}" if code else "FAILED: it ended without doing its work"
    else:
        status = "ok"
    if status.startswith("FAILED") and not any(note.startswith(("FAILED", "ERROR ")) for note in notes):
        notes = output.strip().splitlines()[-3:] + notes
    if len(notes) > _MOST_NOTES:
        notes[_MOST_NOTES:] = [f"and {len(notes) - _MOST_NOTES} more, in {log.name}"]
    return Outcome(step.name, f"{status} ({counts})" if counts else status, notes, output)


def _execute(
    command: Sequence[str], limit: float, folder: Path, environment: Mapping[str, str], log: Path
) -> int | None:
    """The exit status, or None if the time ran out. No process that the command started outlives it."""
    with log.open("w") as file:
        process = subprocess.Popen(
            command,
            cwd=folder,
            env={**environment, "PYTHONUNBUFFERED": "1", "COLUMNS": "200", "NO_COLOR": "1"},
            stdin=subprocess.DEVNULL,
            stdout=file,
            stderr=file,
            start_new_session=True,
        )
    _running.add(process.pid)
    try:
        return process.wait(limit)
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, signal.SIGINT)
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(GRACE)
        return None
    finally:
        _running.discard(process.pid)
        _kill(process.pid)


def stop_all() -> None:
    """Ends the steps that are running. Each is a process group of its own, which Ctrl-C does not reach."""
    for group in list(_running):
        _kill(group)


def _kill(group: int) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(group, signal.SIGKILL)
