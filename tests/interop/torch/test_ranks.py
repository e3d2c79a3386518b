"""DDP, FSDP2 and DTensor on two gloo ranks over loopback. The checks are in ranks.py."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh
from torch.testing._internal.distributed.fake_pg import FakeStore

import opgen as og
from opgen.specs.dropout import dropout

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


@pytest.mark.parametrize("rank", range(4))
def test_masks_on_a_mesh_of_two_dimensions(rank):
    """Dropout needs no communication, so one process can play each rank in turn."""
    x = torch.ones(5, 3, 7, dtype=torch.float64)
    whole = dropout(x, 0.5, og.key(0))
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=4)
    try:
        mesh = init_device_mesh("cpu", (2, 2))
        for dims in [(0, 0), (0, 1), (2, 1), (1, 1)]:
            shard, expected = (distribute_tensor(y, mesh, [*map(Shard, dims)], src_data_rank=None) for y in (x, whole))
            assert torch.equal(dropout(shard, 0.5, og.key(0)).to_local(), expected.to_local())
    finally:
        dist.destroy_process_group()
