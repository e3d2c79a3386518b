"""Runs and counts plain_router.cu on the arrays of a `router_weights` case."""

from pathlib import Path
from typing import Any

import numpy as np

from opgen.bench import instructions
from opgen.bench.cases import Case
from opgen.bench.contenders import Contender
from opgen.interop.numpy import ADAPTER
from opgen.runtime import simulator
from opgen.runtime.cuda import driver, nvrtc

_BLOCK, _TOKENS_PER_BLOCK = 128, 4
_FORMATS = {"forward": "PPPqf", "backward": "PPPPqf"}


def source(case: Case) -> str:
    logits, ids = case.function.inputs
    logit = {"bfloat16": "bf16", "float32": "float"}[logits.dtype]
    defines = f"#define EXPERTS {logits.shape[-1]}\n#define SLOTS {ids.shape[-1]}\n#define Logit {logit}\n"
    return defines + Path(__file__).with_suffix(".cu").read_text()


def figures(case: Case) -> dict[str, dict[str, float]]:
    """Each direction's registers and warp-instructions per token, for sm_90."""
    binary, found = nvrtc.compile_source(source(case), instructions.ARCH), {}
    for direction, formats in _FORMATS.items():
        name, args = f"plain_{direction}", [2**40] * formats.count("P") + [case.rows, 1.0]
        issued = instructions.count(binary.cubin, name, -(-case.rows // _TOKENS_PER_BLOCK), _BLOCK, formats, args)
        found[direction] = {
            "registers": binary.kernels[name].registers,
            "instructions_per_row": issued.total() / case.rows,
        }
    return found


def contender(case: Case, inputs: list[np.ndarray], cotangents: list[np.ndarray], device: int | None) -> Contender:
    """On a CUDA device, or with None in the simulator."""
    adapter: Any = ADAPTER
    if device is not None:
        from opgen.interop.cupy import ADAPTER as adapter
    text, tokens = source(case), len(inputs[0])
    logits, ids, dweights = (adapter.from_numpy(array, device) for array in (*inputs, *cotangents))
    kernels = {way: driver.Kernel(text, f"plain_{way}", formats) for way, formats in _FORMATS.items()}

    def launch(direction: str, arrays: list[Any], like: Any) -> list[Any]:
        result = adapter.empty(like.shape, adapter.describe(like)[0], device)
        args = [*(adapter.memory(array)[0] for array in (*arrays, result)), tokens, case.scalars["scale"]]
        grid = -(-tokens // _TOKENS_PER_BLOCK)
        if device is None:
            simulator.load(text).kernel(f"plain_{direction}").launch(grid, _BLOCK, args)
        else:
            kernels[direction].launch(device, adapter.stream(device), grid, _BLOCK, args)
        return [result]

    def pullback() -> list[Any]:
        return launch("backward", [logits, ids, dweights], logits)

    return Contender(lambda: (launch("forward", [logits, ids], dweights), pullback), adapter.to_numpy)
