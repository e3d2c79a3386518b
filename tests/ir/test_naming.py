"""Names for the values that a spec leaves unnamed."""

import re
from pathlib import Path

from opgen import generated
from opgen.ir import build
from opgen.ir.naming import candidates
from opgen.ir.nodes import Axis

WORD = Axis("word", "word")
IDS = build.scalar("ids", "int64")


def test_a_value_is_named_for_what_it_means():
    values = {
        "ids_in_range": build.in_range(IDS, (WORD,)),
        "clamped_ids": build.clamp(IDS, (WORD,)),
        "last_word": build.sub(build.size((WORD,)), 1),
        "gain_positive": build.less(0, build.scalar("gain", "float32")),
        "ids_negative": build.less(IDS, 0),
        "ids_is_zero": build.equal(IDS, 0),
    }
    assert [candidates(value, {})[0] for value in values.values()] == list(values)


def test_no_name_in_the_library_repeats_a_word_or_runs_on():
    files = Path(generated.__file__).parent.glob("*.cu")
    names = {name for file in files for name in re.findall(r"\b(?:float|int|bool|long) (\w+)[ \[]", file.read_text())}
    assert len(names) > 300
    assert [name for name in names if len(name) > 40 or re.search(r"(?:^|_)(\w+)_\1(?:_|$)", name)] == []
