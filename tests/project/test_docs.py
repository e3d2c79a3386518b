"""Each page's Python blocks run as they stand, in order, as one script in an empty folder. Its excerpts are real."""

import re
import shlex
from pathlib import Path

import pytest

from opgen import compiler

ROOT = Path(__file__).parents[2]
_BLOCK = re.compile(r"^```python\n(.*?)^```$", re.MULTILINE | re.DOTALL)
ALL_PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
PAGES = [page for page in ALL_PAGES if _BLOCK.search(page.read_text("utf-8"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_python_blocks_run(page, python, scratch):
    text, script = page.read_text("utf-8"), ""
    for block in _BLOCK.finditer(text):  # each line keeps the number that it has in the page
        script += "\n" * (text.count("\n", 0, block.start(1)) - script.count("\n")) + block[1]
    (scratch / f"{page.stem}_md.py").write_text(script, "utf-8")
    python(f"{page.stem}_md.py")


_EXCERPT = re.compile(r"^```console\n\$ opgen (.*?)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
EXCERPTS = [(page, found) for page in ALL_PAGES for found in _EXCERPT.finditer(page.read_text("utf-8"))]


def assert_printed(excerpt, output):
    """A line of three dots stands for any lines."""
    pieces = (re.escape(piece) for piece in re.split(r"^\.\.\.\n", excerpt, flags=re.MULTILINE) if piece)
    assert re.search(r"(?:.*\n)*?".join(pieces), output), f"{excerpt}\nis not in\n{output}"


@pytest.mark.parametrize(("page", "excerpt"), EXCERPTS, ids=[found[1] for _, found in EXCERPTS])
def test_a_command_prints_its_excerpt(page, excerpt, opgen, scratch):
    """A spec file is the page's last Python block before the command."""
    words = shlex.split(excerpt[1])
    if words[1].endswith(".py"):
        (scratch / words[1]).write_text(_BLOCK.findall(excerpt.string[: excerpt.start()])[-1], "utf-8")
    assert_printed(excerpt[2], opgen(*words).stdout)


def test_the_readme_quotes_the_routers_cuda(opgen, scratch):
    text = (ROOT / "README.md").read_text("utf-8")
    (scratch / "router.py").write_text(_BLOCK.findall(text)[-1], "utf-8")
    assert_printed(re.search(r"```cuda\n(.*?)```", text, re.DOTALL)[1], opgen("show", "router.py").stdout)


def test_the_architecture_names_every_pass_in_order():
    text = (ROOT / "docs/architecture.md").read_text("utf-8")
    assert re.findall(r"(?:^\| `|--after )([a-z_]+)(?:` \||$)", text, re.MULTILINE) == list(compiler.NAMES[:-1])


def test_every_link_leads_to_a_file_and_a_heading():
    for page in (*ALL_PAGES, ROOT / "CHANGELOG.md"):
        text = re.sub(r"```.*?```|`[^`\n]*\]\([^`\n]*`(?!\])", "", page.read_text("utf-8"), flags=re.DOTALL)
        for path, anchor in re.findall(r"\]\((?!http)([^)#\s]*)#?([^)\s]*)\)", text):
            target = page.parent / path if path else page
            assert target.exists(), (page.name, path)
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE) if anchor else []
            slugs = [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
            assert not anchor or anchor in slugs, (page.name, path, anchor)
