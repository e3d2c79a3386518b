"""Writing and opening generated packages."""

from opgen.packages.opening import Package

__all__ = ["Package"]
