"""DDP, FSDP2 and DTensor on two gloo ranks over loopback. The checks are in ranks.py."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).with_name("ranks.py")


def test_two_ranks_match_one_process(tmp_path, subtests):
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}
    ranks = [subprocess.Popen([sys.executable, "-P", SCRIPT, str(n), "2", tmp_path], env=environment) for n in (0, 1)]
    try:
        codes = [rank.wait(timeout=600) for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    results = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in (0, 1)]
    for name in re.findall(r"@check\ndef (\w+)", SCRIPT.read_text()):
        with subtests.test(name):
            if failures := [found.get(name, "not reached") for found in results if found.get(name) != "ok"]:
                pytest.fail("\n".join(failures), pytrace=False)
    assert codes == [0, 0]
