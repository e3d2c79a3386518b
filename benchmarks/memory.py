"""Counts the peak memory and the product arithmetic of the layers in layers.py, forward and backward. Nothing runs."""

import argparse
import contextlib
import importlib.util
import itertools
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import tables
import torch
from layers import LAYERS, Layer, both_ways
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import FlopCounterMode

Figures = tuple[int, int]  # the peak in bytes, as `Cost` defines it, and the flops of all products


class _Ledger(TorchDispatchMode):
    """Notes when each storage is made and freed."""

    def __init__(self, given: Sequence[Any]) -> None:
        super().__init__()
        self.events: list[tuple[int, int]] = []  # a storage's number, and the bytes that it takes or returns
        self.numbers = weakref.WeakKeyDictionary({x.untyped_storage(): -1 for x in given})

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # Liger reads the count of labels, and whether the cotangent is 1. Neither decides an allocation.
        if function in (torch.ops.aten._local_scalar_dense.default, torch.ops.aten.equal.default):
            return True
        result = function(*args, **kwargs or {})
        for storage in (x.untyped_storage() for x in tree_leaves(result) if isinstance(x, torch.Tensor)):
            if storage not in self.numbers:
                self.numbers[storage] = number = len(self.events)
                self.events.append((number, storage.nbytes()))
                weakref.finalize(storage, self.events.append, (number, -storage.nbytes()))
        return result

    def peak(self, results: Sequence[Any]) -> int:
        left_out = {self.numbers[x.untyped_storage()] for x in results}
        return max(itertools.accumulate((size for number, size in self.events if number not in left_out), initial=0))


def counted(function: Callable[..., Any], layer: Layer, most: int | None = None) -> Figures:
    with FakeTensorMode():
        tensors = layer.draw("cpu", most)
        with FlopCounterMode(display=False) as flops, _Ledger(tensors) as ledger:
            results = both_ways(function, tensors)
        return ledger.peak(results), flops.get_total_flops()


@contextlib.contextmanager
def _as_on_a_gpu() -> Iterator[None]:
    """Liger launches no kernel, and takes the branches that it takes on an H100."""
    from triton.runtime import jit

    class Disguised(str):
        """A CPU build of PyTorch cannot index a fake CUDA tensor. So only Liger is told that this is a GPU."""

        type = "cuda"

    def device(tensor: Any) -> Any:
        asking = sys._getframe(1).f_globals["__name__"]
        return Disguised("cpu") if asking == "liger_kernel.ops.fused_linear_cross_entropy" else original(tensor)

    original = FakeTensor.device.fget
    with (
        mock.patch.object(jit.JITFunction, "run", lambda *_, **__: None),
        mock.patch.object(FakeTensor, "device", property(device)),
        mock.patch.object(torch.cuda, "get_device_capability", lambda *_: (9, 0)),
    ):
        yield


def measure(layer: Layer, most: int | None = None) -> dict[str, Figures]:
    cost = layer.cost(most)
    found = {"opgen": (cost.peak_bytes, sum(cost.product_flops.values())), "PyTorch": counted(layer.eager, layer, most)}
    if layer.liger and all(map(importlib.util.find_spec, ("triton", "liger_kernel"))):
        with _as_on_a_gpu():
            found["Liger"] = counted(layer.liger, layer, most)
    return found


def section(found: dict[str, dict[str, Figures]]) -> dict[str, str]:
    def cells(figures: dict[str, Figures]) -> Iterator[str]:
        for part, unit in enumerate((2**30, 1e12)):
            yield from (f"{figures[name][part] / unit:,.2f}" if name in figures else "-" for name in names)

    names = ("opgen", "PyTorch", "Liger")
    titles = ["Layer", "Size", *(f"{name}, {unit}" for unit in ("GiB", "TFLOP") for name in names)]
    return {"layers": tables.table(titles, ([name, LAYERS[name].model, *cells(each)] for name, each in found.items()))}


def measure_all() -> dict[str, dict[str, Figures]]:
    return {name: measure(layer) for name, layer in LAYERS.items()}


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--docs", type=Path, help="a page whose table is rewritten")
    page, sections = parser.parse_args(arguments).docs, section(measure_all())
    print(*sections.values())
    if page:
        tables.rewrite(page, sections)


if __name__ == "__main__":
    main()
