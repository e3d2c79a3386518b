"""Trees of DTensors, as rank 0 of two sees them. The process group is PyTorch's fake one, which moves no data."""

import numpy as np
import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.testing._internal.distributed.fake_pg import FakeStore

import opgen as og


@pytest.fixture
def mesh():
    torch.distributed.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
    yield init_device_mesh("cpu", (2,))
    torch.distributed.destroy_process_group()


def test_an_optimizer_updates_its_own_shard_and_keeps_moments_for_that_alone(mesh):
    params = {"w": torch.nn.Parameter(DTensor.from_local(torch.ones(2, 3), mesh, [Shard(0)]))}
    slope = torch.arange(12.0).reshape(4, 3)
    opt = og.optim.SGD(params, lr=0.5, momentum=0.5)
    assert opt.step(params, {"w": DTensor.from_local(slope[:2], mesh, [Shard(0)])}) is params
    opt.step(params, {"w": DTensor.from_local(slope, mesh, [Replicate()])})
    assert torch.equal(params["w"].to_local(), 1 - 0.5 * slope[:2] - 0.75 * slope[:2])
    np.testing.assert_array_equal(opt.state_dict()["state"]["params['w']"]["velocity"], 1.5 * slope[:2])


def test_arithmetic_keeps_placements_and_flatten_refuses(mesh):
    sharded = [DTensor.from_local(torch.ones(2, 3), mesh, [Shard(0)])]
    for tree, value in [(og.tree.zeros_like(sharded), 0.0), (og.tree.add(sharded, og.tree.scale(sharded, 2)), 3.0)]:
        assert tree[0].placements == (Shard(0),) and torch.equal(tree[0].to_local(), torch.full((2, 3), value))
    replicated = [DTensor.from_local(torch.tensor([value]), mesh) for value in (3.0, 4.0)]
    assert og.tree.norm(replicated).to_local() == 5
    with pytest.raises(og.ArgumentError, match="to_local"):
        og.tree.flatten(sharded)
