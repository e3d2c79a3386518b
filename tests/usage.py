"""Watches a call on NumPy arrays from outside: the arrays that are alive, the launches, and the products."""

import weakref
from typing import NamedTuple
from unittest import mock

import numpy as np

from opgen.interop.numpy import NumPyAdapter
from opgen.runtime import simulator


class Usage(NamedTuple):
    """As in `Cost`. `products` has the 2mnk of each call of the matrix library."""

    peak_bytes: int
    saved_bytes: int
    launches: int
    products: list[int]


def usage(op, *args, wrt=None, **kwargs):
    """Of a forward and a backward, or with an empty `wrt` of a plain call."""
    events, numbers, launches, products, empty, matmul = [], {}, [], [], NumPyAdapter.empty, np.matmul

    def allocate(*how):
        array = empty(*how)
        numbers[id(array)] = number = len(events)
        events.append((number, array.nbytes))
        weakref.finalize(array, events.append, (number, -array.nbytes))
        return array

    def multiply(a, b, **out):
        products.append(2 * a.size * b.shape[-1])
        return matmul(a, b, **out)

    def counting(cls, name):
        method = getattr(cls, name)
        return mock.patch.object(cls, name, lambda *how: launches.append(name) or method(*how))

    with (
        mock.patch.object(NumPyAdapter, "empty", allocate),
        mock.patch.object(np, "matmul", multiply),
        counting(simulator.Kernel, "launch"),
        counting(NumPyAdapter, "copy_into"),
    ):
        outputs, pullback = (op(*args, **kwargs), None) if wrt == [] else op.vjp(*args, wrt=wrt, **kwargs)
        outputs, between = outputs if isinstance(outputs, tuple) else (outputs,), len(events)
        gradients = pullback([np.ones_like(y) for y in outputs]).values() if pullback else ()
        results = {numbers[id(x if x.base is None else x.base)] for x in (*outputs, *gradients)}
        held = np.cumsum([0, *(size * (number not in results) for number, size in events)])
    return Usage(held.max(), held[between], len(launches) + len(products), products)
