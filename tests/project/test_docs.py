"""Each page's Python blocks run as they stand, in order, as one script in an empty folder."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
_BLOCK = re.compile(r"^```python\n(.*?)^```$", re.MULTILINE | re.DOTALL)
PAGES = [
    page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if _BLOCK.search(page.read_text("utf-8"))
]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_python_blocks_run(page, python, scratch):
    text, script = page.read_text("utf-8"), ""
    for block in _BLOCK.finditer(text):  # each line keeps the number that it has in the page
        script += "\n" * (text.count("\n", 0, block.start(1)) - script.count("\n")) + block[1]
    (scratch / f"{page.stem}_md.py").write_text(script, "utf-8")
    python(f"{page.stem}_md.py")
