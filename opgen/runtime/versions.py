"""The oldest release of each array library that opgen works with. `make compat` tests these."""

import importlib
import re

from opgen.errors import BackendError

# By module: the library's name, its oldest release, and the way to a newer one.
FLOORS = {
    "torch": ("PyTorch", "2.10", '`pip install "torch>=2.10"`'),
    "jax": ("JAX", "0.10", '`pip install "jax>=0.10"`, or on a GPU `pip install "jax[cuda13]>=0.10"`'),
    "cupy": ("CuPy", "14.2", '`pip install ".[cuda13]"` in opgen\'s folder, or `".[cuda12]"` for CUDA 12'),
    "autograd": ("HIPS autograd", "1.9", '`pip install "autograd>=1.9"`'),
    "transformers": ("transformers", "5.27", '`pip install "transformers>=5.27"`'),
}


def require(module: str) -> None:
    """Refuses a library that is older than its floor. Call it before importing code that needs a newer one."""
    if module not in FLOORS:
        return
    name, floor, upgrade = FLOORS[module]
    found = _version(module)
    if _release(found) < _release(floor):
        raise BackendError(f"opgen needs {name} {floor} or later, and this is {name} {found}. Upgrade with {upgrade}.")


def _version(module: str) -> str:
    if module == "autograd":  # it has no __version__
        from importlib import metadata

        return metadata.version(module)
    return importlib.import_module(module).__version__


def _release(version: str) -> list[int]:
    """The major and the minor number, so that a vendor's build such as 2.11.0a0+git counts as 2.11."""
    return [int(number) for number in re.findall(r"\d+", version)[:2]]
