"""Nested parameters as one vector: dicts, lists, tuples, dataclasses and NamedTuples of any library's arrays.

A tree's trainables are its float arrays that are not frozen, with dict keys sorted and fields in declared order. An
array in two places is one trainable. Every other leaf passes through these functions unchanged.
"""

from opgen.tree.arithmetic import add, inner, map, norm, scale, trainables, zeros_like
from opgen.tree.vectors import flatten

__all__ = ["add", "flatten", "inner", "map", "norm", "scale", "trainables", "zeros_like"]
