"""`opgen show`, `check` and `cache`, and what every command does with bad or untidy input."""

import os
import pty
import re
import subprocess
import sys

import pytest

import opgen as og
from opgen.specs.router import router_weights

ROUTER = ("router_weights", "expert=60", "slot=4")


def on_terminal(*words):
    """What a command writes when both its streams are a terminal."""
    ours, theirs = pty.openpty()
    environment = {name: value for name, value in os.environ.items() if name != "NO_COLOR"} | {"TERM": "xterm"}
    command = [sys.executable, "-m", "opgen", *map(str, words)]
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=theirs, stderr=theirs, env=environment) as process:
        os.close(theirs)
        output = b""
        with open(ours, "rb", buffering=0) as stream:
            try:
                while chunk := stream.read(4096):
                    output += chunk
            except OSError:  # Linux's way to say that the other end has closed
                pass
    assert process.returncode == 0, output
    return output.decode()


def test_show_prints_the_source_plain_in_a_pipe_and_highlighted_on_a_terminal(opgen):
    source = router_weights.specialize(expert=60, slot=4).source
    assert opgen("show", *ROUTER).stdout == source
    coloured = on_terminal("show", *ROUTER)
    assert "\x1b[" in coloured
    assert re.sub(r"\x1b\[[\d;]*m", "", coloured).split() == source.split()


def test_long_commands_show_progress_on_a_terminal_only(opgen, write):
    assert "compiling scaled" in on_terminal("generate", write(), "-o", "out")
    assert "checking scaled" in on_terminal("check", "spec.py")
    assert re.search(r"0/1.* \S*0:00:0\d\S* measuring scaled", on_terminal("bench", "spec.py", "--rows", 8))
    assert opgen("check", "spec.py").stderr == opgen("generate", "spec.py", "-o", "other").stderr == ""


@pytest.mark.parametrize(
    ("view", "expected"),
    [
        ("--math", [r"^total = sum\(e, expert\)$", "^dlogits = "]),
        ("--plan", ["^forward:", "^backward:", r"launch \w+: .* threads", "expert"]),
        ("--ir", [r"^graph router_weights\(logits: bfloat16\[\.\.\., expert=60\]", "return dlogits"]),
        ("--sass", [r"^// \w+ on sm_90: \d+ registers", "LDG", "EXIT"]),
        ("--dot", [r'\Adigraph "router_weights" \{$', r"forward_\d+ -> forward_\d+;", 'label="dlogits"', r"^\}\n\Z"]),
    ],
)
def test_each_view(opgen, view, expected):
    text = opgen("show", *ROUTER, view).stdout
    for pattern in expected:
        assert re.search(pattern, text, re.MULTILINE), pattern


def test_values_may_be_spelt_in_several_ways(opgen):
    one = opgen("show", *ROUTER, "logits=bf16", "renormalize=true", "--ir").stdout
    assert one == opgen("show", "--ir", "renormalize=True", "logits=bfloat16", *ROUTER).stdout
    assert one != opgen("show", *ROUTER, "renormalize=FALSE", "--ir").stdout
    assert "weight.down" in opgen("show", "dense", "weight=LowRank", "rank=4", "--math").stdout
    assert "=24" in opgen("show", "softmax", "x=f16[24,5]", "axis=0", "--ir").stdout


def test_what_a_spec_prints_stays_out_of_the_view(opgen, write):
    result = opgen("show", write(before="print('hello')\n"))
    assert result.stdout.startswith("// scaled") and result.stderr == "hello\n"


def test_a_closed_pipe_is_no_error(scratch):
    command = [sys.executable, "-m", "opgen", "show", *ROUTER]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert process.stderr.read() == b""
    assert process.returncode == 0


def test_check_prints_a_row_for_each_signature(opgen, write):
    rows = opgen("check", write(), "center=true,false").stdout.splitlines()
    assert [row.split()[-1] for row in rows[1:3]] == ["ok", "ok"]
    assert "center=True" in rows[1] and "center=False" in rows[2]
    assert rows[-1].startswith("2 of 2 passed")


def test_a_failed_check_has_status_one_and_the_others_still_run(opgen, write):
    body = """
    @og.custom_gradient
    def _square(x):
        return x * x, lambda dy: (2.01 * x * dy,)

    @og.op
    def wrong(x: Row) -> Row:
        return _square(x)

    @og.op
    def right(x: Row) -> Row:
        return x * x
    """
    text = opgen("check", write(body=body), status=1).stdout
    assert re.search(r"^wrong .* FAILED *\nright .* ok", text, re.MULTILINE)
    assert "dx is not the derivative" in text
    opgen("check", "spec.py:wrong", "--no-differences")


def test_cache_info_and_clear(opgen, write, scratch):
    with og.config(cache_dir=scratch / "cache"):
        opgen("show", write())
        (scratch / "cache/notes.txt").write_text("mine")
        assert re.match(rf"folder +{re.escape(str(scratch))}/cache\nentries +1\n", opgen("cache", "info").stdout)
        assert "Removed 1 entry" in opgen("cache", "clear").stdout
    assert os.listdir("cache") == ["notes.txt"]


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("show spce.py", "no file or folder spce.py. Did you mean 'spec.py'?"),
        ("show router_weight", "Did you mean 'router_weights'?"),
        ("show spec.py:scale", "Did you mean 'scaled'?"),
        ("show spec.py featur=8", "Did you mean 'feature'?"),
        ("show spec.py centre=true", "Did you mean 'center'?"),
        ("show spec.py x=flaot16", "Did you mean 'float16'?"),
        ("show spec.py center=maybe", "center must be bool, not 'maybe'"),
        ("show spec.py feature=1.5", "feature is an axis"),
        ("show spec.py feature=", "lacks a value"),
        ("show spec.py center=true,false", "center has several values"),
        ("show spec.py --math --plan", "different views"),
        ("show spec.py --sass --arch sm_70", "sm_70 is too old"),
        ("show glu activation=sliu", "Did you mean 'silu'?"),
        ("show spec.py glu", "several: scaled, glu"),
        ("show feature=8", "Name an op"),
        ("check spec.py glu centre=true", "None of the ops has a parameter or axis 'centre'"),
        ("check spec.py --backend gpu", "backend='gpu' is unknown"),
        ("check .. ", "has no op"),
        ("generate spec.py -o spec.py", "spec.py is a file"),
        ("generate spec.py -o spec.py/out", "Not a directory"),
        ("generate spec.py -o out center=true,false --max-variants 1", "over 1 signatures"),
        ("generate spec.py -o out feature=1,2,3,4,5,6,7,8,9 x=f16,bf16,f32,f64 center=true,false", "over 64"),
    ],
)
def test_bad_input_gets_a_short_message(opgen, write, command, message):
    write()
    result = opgen(*command.split(), status=2)
    assert message in result.stderr
    assert result.stdout == "" and len(result.stderr.splitlines()) <= 3
    assert not os.path.exists("out")


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("1 / 0", "spec.py:7: importing it raised ZeroDivisionError"),
        ("raise SystemExit(0)", "spec.py:7: importing it raised SystemExit"),
        ("import no_such_module", "spec.py:7: importing it raised ModuleNotFoundError"),
        ("from . import nothing", "spec.py:7: importing it raised ImportError"),
        ("from .. import something", "spec.py:7: this import leaves the spec's folder"),
        ("def broken(:", "spec.py:7: Python cannot read this file"),
        ("return 1", "spec.py:7: Python cannot read this file"),
        ("@og.op\ndef f(x: Row) -> Row:\n    return {}['key']", "spec.py:9: the spec raised KeyError"),
        ("@og.op\ndef f(x: Row) -> Row:\n    return x if x > 0 else -x", "spec.py:9: "),
        ("@og.op\ndef f(x) -> Row:\n    return x", "parameter 'x' has no annotation"),
        ("def f(x): ...", "spec.py has no op"),
    ],
)
def test_a_spec_that_raises_is_cited(opgen, write, body, message):
    write(body=body)
    assert message in opgen("show", "spec.py", status=2).stderr


def test_a_missing_tool_is_named_without_a_traceback(python, write, scratch):
    write()
    no_compiler = python("-m", "opgen", "check", "spec.py", status=2, PATH=scratch, CXX="")
    assert no_compiler.stderr.startswith("error: The simulator needs a C++ compiler")
    no_cupy = "import sys; sys.modules['cupy'] = None; from opgen.cli import main; main()"
    assert "pip install" in python("-c", no_cupy, "show", "spec.py", "--sass", status=2).stderr


@pytest.mark.parametrize(
    ("name", "encode"),
    [
        ("bom.py", lambda text: text.encode("utf-8-sig")),
        ("CRLF.PY", lambda text: text.replace("\n", "\r\n").encode()),
        ("latin.py", lambda text: f"# coding: latin-1\n{text}".encode("latin-1")),
        ("mes spécs/2e essai.v1.py", str.encode),
        ("lr=0.1/select.py", str.encode),
        ("future.py", lambda text: f"from __future__ import annotations\n{text}".encode()),
    ],
)
def test_untidy_spec_files_give_the_same_kernels(opgen, write, load, scratch, name, encode):
    expected = opgen("show", write()).stdout
    (scratch / name).parent.mkdir(exist_ok=True)
    (scratch / name).write_bytes(encode((scratch / "spec.py").read_text().replace("Each row", "Chaque rangée")))
    assert opgen("show", f"{name}:scaled").stdout == expected
    opgen("generate", name, "-o", "out")
    scaled = load("out").scaled
    assert scaled.__doc__.startswith("Chaque rangée")
    kernels = expected.partition("// ---- Kernels\n")[2].partition("// ---- Helpers")[0]
    assert "__global__" in kernels and scaled.specialize().source.endswith(kernels[:-1])
