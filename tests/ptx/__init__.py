"""Executes PTX on the CPU, by translating it to C++ that runs on the simulator's fibers and under its sanitizer.

So the tests run what NVRTC made of a text, with its inline assembly, where the simulator runs host twins.
"""

from ptx.backend import executing
from ptx.module import load
from ptx.parse import UnsupportedError

__all__ = ["UnsupportedError", "executing", "load"]
