"""Generates the router, runs it forward and backward, and prints what came out. `make demo` runs this."""

import importlib
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np

import opgen as og

TOKENS, EXPERTS, SLOTS = 4096, 256, 8
SIGNATURE = {"expert": EXPERTS, "slot": SLOTS, "logits": "bfloat16", "ids": "int32"}


def generate(folder: Path):
    """Writes the package, and imports the op from it."""
    words = ["generate", "router_weights", "-o", str(folder), *(f"{name}={x}" for name, x in SIGNATURE.items())]
    print("$ opgen", *words, flush=True)
    subprocess.run([sys.executable, "-m", "opgen", *words], check=True)
    sys.path.insert(0, str(folder.parent))
    return importlib.import_module(folder.name).router_weights


def find_gpu():
    """CuPy, if it has a device to run on."""
    try:
        import cupy

        return cupy if cupy.cuda.runtime.getDeviceCount() else None
    except (ImportError, RuntimeError):
        return None


def forward_and_backward(op, logits, ids, dweights):
    weights, pullback = op.vjp(logits, ids, 2.5)
    return weights, pullback(dweights)["logits"]


def main(folder: Path) -> None:
    router_weights = generate(folder)
    specialization = router_weights.specialize(**SIGNATURE)
    print(f"\nThe spec's math, and the gradient derived from it:\n\n{specialization.formulas}")

    rng = np.random.default_rng(0)
    logits = rng.normal(size=(TOKENS, EXPERTS)).astype(ml_dtypes.bfloat16)
    ids = np.argsort(-logits.astype(np.float32))[:, :SLOTS].astype(np.int32)
    arrays = (logits, ids, rng.normal(size=(TOKENS, SLOTS)).astype(np.float32))
    if cupy := find_gpu():
        results = [x.get() for x in forward_and_backward(router_weights, *map(cupy.asarray, arrays))]
    else:
        with og.config(backend="sim"):
            results = forward_and_backward(router_weights, *arrays)
    with og.config(backend="reference"):
        expected = forward_and_backward(router_weights, logits.astype(float), ids, arrays[2].astype(float))

    print(f"\n{TOKENS:,} tokens × {EXPERTS} experts, {'on the GPU' if cupy else 'in the simulator (no GPU found)'}:")
    for name, result, exact in zip(("weights", "dlogits"), results, expected):
        error = np.abs(result.astype(float) - exact).max() / np.abs(exact).max()
        print(f"    {name}, {result.dtype}: off the float64 reference by {error:.1e} of its largest value")

    print("\nCompiled for sm_90:")
    try:
        for kernel in specialization.compile(arch="sm_90"):
            print(f"    {kernel.name}: {kernel.registers} registers, {kernel.spill_bytes} bytes spilled")
    except og.BackendError as error:
        print(f"    {error}")
    (source,) = folder.glob(f"*expert{EXPERTS}*.cu")
    print(f"\nThe CUDA is in {source}")


if __name__ == "__main__":
    try:
        main(Path(sys.argv[1] if len(sys.argv) > 1 else "build/demo/router"))
    except og.OpgenError as error:
        sys.exit(f"error: {error}")
