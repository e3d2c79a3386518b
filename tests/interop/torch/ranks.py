"""One rank of test_ranks.py: `python ranks.py RANK WORLD FOLDER`. Each check compares with the same work unsharded."""

import copy
import datetime
import json
import math
import sys
import traceback
from pathlib import Path
from typing import Annotated

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor, init_device_mesh
from torch.distributed.tensor.debug import CommDebugMode
from torch.testing import assert_close

import opgen as og
from opgen import nn
from opgen.specs.dense import dense
from opgen.specs.dropout import dropout
from opgen.specs.linear_losses import linear_cross_entropy
from opgen.specs.losses import cross_entropy
from opgen.specs.norms import rms_norm
from opgen.specs.recurrent import RNNWeights, gru
from opgen.specs.router import route

CHECKS = {}
WHOLE = Replicate()


def check(function):
    CHECKS[function.__name__] = function


def draw(*shape):
    return torch.randn(shape, dtype=torch.float64, requires_grad=True)


def compare(mesh, function, *pairs, sharded=None):
    """Runs `function` whole and on DTensors. Gives the outputs' placements, and the collectives of the forward."""
    whole = [array for array, _ in pairs]
    spread = [distribute_tensor(x.detach(), mesh, [p]).requires_grad_(x.requires_grad) for x, p in pairs]
    expected = torch.utils._pytree.tree_leaves(function(*whole))
    if sharded:
        found, counts = [sharded(*spread)], {}
    else:
        with CommDebugMode() as traffic:
            found = torch.utils._pytree.tree_leaves(function(*spread))
        counts = {str(op).rpartition(".")[2]: count for op, count in traffic.get_comm_counts().items()}
    gathered = [y.full_tensor() for y in found]
    assert_close(gathered, expected)
    gradients = [
        torch.autograd.grad(sum((y.sin()).sum() for y in ys if y.requires_grad), [x for x in xs if x.requires_grad])
        for ys, xs in ((gathered, spread), (expected, whole))
    ]
    assert_close([gradient.full_tensor() for gradient in gradients[0]], gradients[1])
    return [y.placements[0] for y in found], counts


def train(mesh, wrap):
    whole = torch.nn.Sequential(torch.nn.Linear(4, 4), nn.RMSNorm(4), torch.nn.Linear(4, 4)).double()
    model, rank = wrap(copy.deepcopy(whole)), mesh.get_rank()
    optimizers = [torch.optim.SGD(module.parameters(), lr=0.5) for module in (model, whole)]
    for _ in range(3):
        x, labels = draw(2, 3, 4).detach(), torch.randint(4, (2, 3))
        cross_entropy(model(x[rank]), labels[rank]).backward()
        cross_entropy(whole(x), labels).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert_close([p.full_tensor() if isinstance(p, DTensor) else p for p in model.parameters()], [*whole.parameters()])


@check
def ddp(mesh):
    train(mesh, torch.nn.parallel.DistributedDataParallel)


@check
def fsdp2(mesh):
    def wrap(model):
        for module in (*model, model):
            fully_shard(module, mesh=mesh)
        return model

    train(mesh, wrap)


@check
def rows_stay_sharded(mesh):
    for shape, dim in [((5, 3, 4), 0), ((2, 3, 4), 1), ((1, 4), 0)]:  # uneven; by sequence; one rank has nothing
        assert compare(mesh, rms_norm, (draw(*shape), Shard(dim)), (draw(4), WHOLE)) == ([Shard(dim)], {})


@check
def a_reduced_axis_is_gathered(mesh):
    placements, counts = compare(mesh, rms_norm, (draw(3, 4), Shard(1)), (draw(4), Shard(0)))
    assert placements == [WHOLE] and counts == {"all_gather_into_tensor": 2}


@check
def a_partial_input_is_summed_first(mesh):
    x, weight = draw(3, 4), draw(4)
    found = rms_norm(DTensor.from_local(x, mesh, [Partial()]), weight)
    assert_close(found.full_tensor(), rms_norm(2 * x, weight))


@check
def a_mean_loss_counts_every_shards_labels(mesh):
    labels = torch.tensor([1, -100, -100, 0, 3])
    placements, counts = compare(mesh, cross_entropy, (draw(5, 4), Shard(0)), (labels, WHOLE))
    assert placements == [WHOLE] and counts == {"all_reduce": 2}


@check
def a_fused_loss_in_chunks(mesh):
    labels = torch.tensor([1, -100, -100, 0, 3, 8, 2])
    with og.config(workspace=2 * 9 * 8):
        found = compare(mesh, linear_cross_entropy, (draw(7, 4), Shard(0)), (draw(9, 4), WHOLE), (labels, Shard(0)))
        assert found == ([WHOLE], {"all_reduce": 2})
        compare(mesh, linear_cross_entropy, (draw(7, 4), Shard(0)), (draw(9, 4), Shard(0)), (labels, WHOLE))


class Head(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(draw(9, 4).detach())

    def forward(self, x, labels):
        return linear_cross_entropy(x, self.weight, labels)


@check
def fsdp2_frees_the_head_between_the_forward_and_the_backward(mesh):
    head, x, labels, rank = Head(), draw(2, 7, 4), torch.randint(9, (2, 7)), mesh.get_rank()
    weight = head.weight.detach().clone().requires_grad_()
    torch.nn.functional.cross_entropy((x @ weight.T).flatten(0, 1), labels.flatten()).backward()
    fully_shard(head, mesh=mesh, reshard_after_forward=True)
    for workspace in (2 * 9 * 8, 2**20):
        with og.config(workspace=workspace):
            head(x[rank], labels[rank]).backward()
        assert_close(head.weight.grad.full_tensor(), weight.grad)
        head.zero_grad()


@check
def a_bad_label_on_one_rank_is_nan_on_all(mesh):
    logits = distribute_tensor(draw(2, 4).detach(), mesh, [Shard(0)])
    assert math.isnan(cross_entropy(logits, torch.tensor([0, 9])).to_local())


@check
def a_sharded_dropout_is_the_unsharded_one(mesh):
    for dim in range(3):
        found = compare(mesh, lambda x: dropout(x, 0.5, og.key(1)), (draw(5, 3, 7), Shard(dim)))
        assert found == ([Shard(dim)], {})
    x = torch.ones(5, 7, dtype=torch.float64)
    torch.manual_seed(1)
    found = dropout(distribute_tensor(x, mesh, [Shard(0)])).full_tensor()
    torch.manual_seed(1)
    assert torch.equal(found, dropout(x))


@og.op
def standardize(
    x: Annotated[og.Float, "... feature"], gain: Annotated[og.Float, "feature"]
) -> tuple[Annotated[og.Float, "... feature"], Annotated[og.Float, "feature"]]:
    variance = og.var(x, ...)
    return (x - og.mean(x, ...)) * og.rsqrt(variance) * gain + og.arange(...), variance * gain


@og.op
def peak(x: Annotated[og.Float, "... feature"]) -> Annotated[og.Float, "feature"]:
    return og.max(x, ...)


@check
def sums_over_the_shards_feed_later_ones(mesh):
    with og.config(backend="reference"):
        placements, counts = compare(mesh, standardize, (draw(2, 5, 4), Shard(1)), (draw(4), WHOLE))
        assert placements == [Shard(1), WHOLE] and counts == {"all_reduce": 2}
        assert compare(mesh, peak, (draw(5, 4), Shard(0))) == ([WHOLE], {"all_gather_into_tensor": 1})


@check
def placements_follow_the_axes(mesh):
    def recur(x, w_ih, w_hh, lengths):
        return gru(x, RNNWeights(w_ih, w_hh), lengths=lengths)

    with og.config(backend="reference"):
        weights = [(draw(6, 4), WHOLE), (draw(6, 2), WHOLE), (torch.tensor([2, 0, 1]), Shard(0))]
        assert compare(mesh, recur, (draw(3, 2, 4), Shard(0)), *weights) == ([Shard(0), Shard(1)], {})
        assert compare(mesh, dense, (draw(3, 4), WHOLE), (draw(5, 4), Shard(0)), (draw(5), WHOLE)) == ([Shard(1)], {})
        assert compare(mesh, lambda x: route(x, k=2), (draw(3, 4), Shard(0))) == ([Shard(0)] * 2, {})
        shared = compare(mesh, lambda x: dropout(x, 0.5, og.key(1), dims=(0, 1)), (draw(6, 5, 2), Shard(1)))
        assert shared == ([Shard(1)], {})


@og.op
def tempered(
    x: Annotated[og.Float, "... feature"], scale: float
) -> tuple[Annotated[og.Float, "... feature"], Annotated[og.Float, "feature"]]:
    mean = og.mean(og.sin(x * scale), ...)
    return (x - mean) * scale, mean * scale


@check
def a_float_parameter_gets_the_gradient_of_all_shards(mesh):
    with og.config(backend="reference"):
        x, scale = draw(5, 4), draw()
        compare(mesh, tempered, (x, Shard(0)), (scale, WHOLE))
        sharded = sum(y.full_tensor().sum() for y in tempered(distribute_tensor(x.detach(), mesh, [Shard(0)]), scale))
        whole = sum(y.sum() for y in tempered(x, scale))
        assert_close(torch.autograd.grad(sharded, scale), torch.autograd.grad(whole, scale))


@check
def a_compiled_loss(mesh):
    def loss(x, weight, labels):
        return cross_entropy(rms_norm(x, weight), labels)

    fast = torch.compile(loss, backend="aot_eager", fullgraph=True)
    compare(mesh, loss, (draw(4, 4), Shard(0)), (draw(4), WHOLE), (torch.tensor([1, -100, 0, 3]), WHOLE), sharded=fast)


@check
def what_needs_memory_is_refused(mesh):
    x = distribute_tensor(draw(2, 4).detach(), mesh, [Shard(0)])
    for call in (lambda: rms_norm.vjp(x), lambda: rms_norm.into(x)(x), lambda: rms_norm.jvp(x, tangents={"x": x})):
        with pytest.raises(og.ArgumentError, match="plain call"):
            call()


def main(rank, world, folder):
    torch.set_num_threads(1)
    store = dist.FileStore(str(folder / "store"), world)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=world, timeout=datetime.timedelta(seconds=120))
    mesh, results = init_device_mesh("cpu", (world,)), {}
    for name, function in CHECKS.items():
        torch.manual_seed(0)
        try:
            function(mesh)
            results[name] = "ok"
        except Exception:
            results[name] = traceback.format_exc()
        (folder / f"{rank}.json").write_text(json.dumps(results))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]), Path(sys.argv[3]))
