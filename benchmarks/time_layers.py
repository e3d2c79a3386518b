"""Times layers of layers.py on the GPU, forward and backward together, for gpu_check.py."""

import argparse
import json
import sys
import traceback
from collections.abc import Callable, Sequence
from typing import Any

import torch
from layers import LAYERS, Layer, both_ways

from opgen.bench import timing

_AGREEMENT = 0.05  # of a result's norm; the peers round intermediate values to bfloat16
_COMPILED = ("linear_cross_entropy",)  # compiling the others would take more time than there is


def contenders(layer: Layer) -> dict[str, Callable[..., Any]]:
    compiled = torch.compile(layer.eager, dynamic=False) if layer.op.__name__ in _COMPILED else None
    found = {"opgen": layer.op, "PyTorch": layer.eager, "Liger": layer.liger, "torch.compile": compiled}
    return {name: function for name, function in found.items() if function}


def time_layer(layer: Layer, stopwatch: timing.Stopwatch, rehearsal: bool) -> bool:
    """Whether all that could run agreed."""
    tensors, expected, agreed = layer.draw(*(("cpu", 8) if rehearsal else ("cuda",))), None, True
    for name, function in list(contenders(layer).items())[: 2 if rehearsal else None]:
        try:
            results = [x.detach().flatten()[::7].float() for x in both_ways(function, tensors)]
            expected = expected or results
            if not all((x - y).norm() <= _AGREEMENT * y.norm() for x, y in zip(results, expected, strict=True)):
                raise ArithmeticError("its results differ from the first contender's")
            seconds = stopwatch.seconds(lambda _, function=function: both_ways(function, tensors))  # type: ignore[misc]
            print("TIME", json.dumps([f"{layer.op.__name__}, both directions", name, seconds]))
        except Exception as error:  # the other contenders are still wanted
            skipped = isinstance(error, ModuleNotFoundError | torch.OutOfMemoryError) and name != "opgen"
            if not skipped:
                traceback.print_exc()
            reason = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
            print(f"{'SKIPPED' if skipped else 'FAILED'} {name} on {layer.op.__name__}: {reason}")
            agreed &= skipped
    return agreed


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("layers", nargs="+", choices=LAYERS)
    parser.add_argument("--rehearse", action="store_true", help="for the stand-in: tiny sizes, on the host")
    options = parser.parse_args(arguments)
    if not (options.rehearse or torch.cuda.is_available()):
        sys.exit("PyTorch has no CUDA device")
    stopwatch = timing.Stopwatch(1 if options.rehearse else 3)
    agreed = [time_layer(LAYERS[name], stopwatch, options.rehearse) for name in options.layers]
    sys.exit(not all(agreed))


if __name__ == "__main__":
    main()
