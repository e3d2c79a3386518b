"""Compiles Liger's kernels for sm_90 with no GPU, and counts them as opgen's are counted.

Liger's own Python runs on host tensors and picks its blocks and warps. Each launch is compiled and noted, and not run.
"""

import contextlib
import math
from collections.abc import Iterator
from typing import Any, NamedTuple
from unittest import mock

import peers

from opgen.bench import instructions
from opgen.bench.cases import Case

OPS = ("softmax", "rms_norm", "layer_norm", "add_rms_norm", "glu")
_MULTIPROCESSORS = 132  # of an H100. A norm's backward has a block on each, and off a GPU it has one in all
_FORMATS = {"i32": "i", "i64": "q", "u32": "I", "u64": "Q", "fp32": "f", "fp64": "d", "u1": "?", "i1": "?"}


class Launch(NamedTuple):
    kernel: Any
    blocks: int
    formats: str
    args: list[float]


@contextlib.contextmanager
def compiling() -> Iterator[list[Launch]]:
    """Raises ImportError where Triton is missing."""
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource, make_backend
    from triton.runtime import jit

    target = GPUTarget("cuda", 90, 32)
    backend, launches = make_backend(target), []

    def run(function: Any, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> None:
        binder = jit.create_function_from_signature(function.signature, function.params, backend)
        bound, specialization, options = binder(*args, **kwargs)
        options, signature, constants, attributes = function._pack_args(backend, kwargs, bound, specialization, options)
        kernel = triton.compile(ASTSource(function, signature, constants, attributes), target, options.__dict__)
        passed = [(kind, bound[name]) for name, kind in signature.items() if kind != "constexpr"]
        formats = "".join("P" if kind.startswith("*") else _FORMATS[kind] for kind, _ in passed)
        values = [value.data_ptr() if kind.startswith("*") else value for kind, value in passed]
        blocks = math.prod(grid(bound) if callable(grid) else grid)
        launches.append(Launch(kernel, blocks, formats, values))

    with mock.patch.object(jit.JITFunction, "run", run):
        yield launches


def launches(case: Case) -> tuple[int, dict[str, list[Launch]]]:
    """The rows of one multiprocessor, and each direction's launches on them."""
    rows = max(case.rows // _MULTIPROCESSORS, 2)
    with compiling() as noted:
        _, pullback = peers.liger(case, *case.draw({**case.sizes, case.row_axis: rows}), None).forward()
        forward = list(noted)
        pullback()
    return rows, {"forward": forward, "backward": noted[len(forward) :]}


def figures(case: Case) -> dict[str, dict[str, float]]:
    """Each direction's warp-instructions per row. PyTorch's sum of the blocks' weight gradients is left out."""
    rows, directions = launches(case)
    return {way: {"instructions_per_row": sum(map(_issued, noted)) / rows} for way, noted in directions.items()}


def _issued(launch: Launch) -> int:
    cubin, about = launch.kernel.asm["cubin"], launch.kernel.metadata
    return instructions.count(
        cubin, about.name, launch.blocks, 32 * about.num_warps, launch.formats, launch.args
    ).total()
