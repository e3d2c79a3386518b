"""Binds a product of matrices: finds each operand's strides, and copies one only if no matrix library can read it."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from opgen.ir import dtypes
from opgen.ir.plan import Dot, Matrices, resolve
from opgen.runtime.arrays import Shape
from opgen.runtime.backends import Gemm, Operand
from opgen.runtime.bound import BoundPlan, Copy, Ready, Scalars, Values


class _View(NamedTuple):
    """A buffer with its dimensions in the order of the batch, the rows and the columns."""

    slot: int
    dtype: str
    shape: Shape
    strides: Shape
    sizes: Shape  # of the three groups
    merged: tuple[int | None, ...]  # each group's one stride, or None if its dimensions do not merge


def _factor_strides(shape: Shape, strides: Shape, factors: Shape) -> list[int]:
    """The strides of an array after its dimensions are split into these factors."""
    dims, found, left, stride = list(zip(shape, strides)), [], 1, 1
    for factor in reversed(factors):
        while left == 1 and factor > 1:
            left, stride = dims.pop()
        found.append(stride)
        left, stride = left // factor, stride * factor
    return found[::-1]


def _merged(dims: Sequence[tuple[int, int]]) -> int | None:
    dims = [(size, stride) for size, stride in dims if size > 1]
    merges = all(outer == size * inner for (_, outer), (size, inner) in itertools.pairwise(dims))
    return (dims[-1][1] if dims else 0) if merges else None


def _view(matrices: Matrices, plan: BoundPlan) -> _View:
    name, factors = matrices.buffer, tuple(resolve(size, plan.sizes) for size in matrices.shape)
    padded = [tuple(max(size, 1) for size in shape) for shape in (plan.shapes[name], factors)]
    strides = _factor_strides(padded[0], plan.layouts[name].strides or (), padded[1])
    groups = [[(factors[place], strides[place]) for place in group] for group in matrices.groups]
    shape, ordered = (tuple(dim[part] for group in groups for dim in group) for part in (0, 1))
    sizes = tuple(math.prod(size for size, _ in group) for group in groups)
    return _View(plan.slots[name], plan.buffers[name].dtype, shape, ordered, sizes, tuple(map(_merged, groups)))


def _in_place(view: _View, dtype: str, *, transposable: bool) -> Operand | None:
    (_, rows, columns), (batch_stride, row_stride, column_stride) = view.sizes, view.merged
    if view.dtype != dtype or batch_stride is None or row_stride is None or column_stride is None or batch_stride < 0:
        return None
    if (column_stride == 1 or columns == 1) and (row_stride >= columns or rows == 1):
        return Operand(dtype, False, row_stride if rows > 1 else columns, batch_stride)
    if transposable and (row_stride == 1 or rows == 1) and (column_stride >= rows or columns == 1):
        return Operand(dtype, True, column_stride if columns > 1 else rows, batch_stride)
    return None


def _copied_once(view: _View, dtype: str, plan: BoundPlan) -> _View:
    """An operand that no step of a loop changes, packed before the first."""
    adapter, slot, size = plan.site.adapter, plan.constant(0), math.prod(view.shape) * dtypes.itemsize(dtype)

    def run(values: Values, arrays: list[Any], scalars: Scalars) -> None:
        adapter.copy_into(arrays[slot], adapter.view(arrays[view.slot], values[view.slot], view.shape, view.strides))

    plan.resident.append((slot, slot, view.shape, dtype))
    plan.prologue.append(Ready(run, [(1, Copy(size))], size))
    return view._replace(slot=slot)


def bind_dot(step: Dot, plan: BoundPlan) -> Ready | None:
    backend, adapter, device, _ = plan.site
    left, right, result = views = [_view(matrices, plan) for matrices in (step.left, step.right, step.result)]
    if 0 in result.sizes or (step.accumulate and not left.sizes[2]):
        return None

    def as_array(view: _View, values: Values, arrays: list[Any]) -> Any:
        return adapter.view(arrays[view.slot], values[view.slot], view.shape, view.strides)

    if not left.sizes[2]:

        def clear(values: Values, arrays: list[Any], scalars: Scalars) -> None:
            adapter.copy_into(as_array(result, values, arrays), adapter.full((), 0.0, result.dtype, device))

        return Ready(clear, [(1, Copy(plan.bytes(step.result.buffer)))])

    operand_dtype = left.dtype if left.dtype == right.dtype and result.dtype != "float64" else result.dtype
    wanted = (operand_dtype, operand_dtype, result.dtype)
    direct = [_in_place(view, dtype, transposable=view is not result) for view, dtype in zip(views, wanted)]
    packed = [Operand(dtype, False, view.sizes[2], view.sizes[1] * view.sizes[2]) for view, dtype in zip(views, wanted)]
    a, b, c = (operand or copy for operand, copy in zip(direct, packed))
    gemm = Gemm(result.sizes[0], result.sizes[1], result.sizes[2], left.sizes[2], a, b, c, step.accumulate)
    multiply, workspace = backend.multiplier(adapter, device, gemm), plan.workspace
    for number, matrices in enumerate((step.left, step.right)):
        if direct[number] is None and matrices.buffer in plan.invariant:
            views[number], direct[number] = _copied_once(views[number], wanted[number], plan), packed[number]
    copied = [number for number, operand in enumerate(direct) if operand is None]
    if not copied:
        first, second, third = (view.slot for view in views)
        return Ready(lambda v, _, __: multiply(v[first], v[second], v[third], v[workspace]), [(1, gemm)])

    def run(values: Values, arrays: list[Any], scalars: Scalars) -> None:
        copies = {number: adapter.empty(views[number].shape, wanted[number], device) for number in copied}
        for number, copy in copies.items():
            if number < 2 or step.accumulate:
                adapter.copy_into(copy, as_array(views[number], values, arrays))
        a, b, c = (adapter.address(copies[n]) if n in copies else values[view.slot] for n, view in enumerate(views))
        multiply(a, b, c, values[workspace])
        if 2 in copies:
            adapter.copy_into(as_array(result, values, arrays), copies[2])

    sizes = [math.prod(views[number].shape) * dtypes.itemsize(wanted[number]) for number in copied]
    copies = [(1 + (number == 2 and step.accumulate), Copy(size)) for number, size in zip(copied, sizes)]
    return Ready(run, [*copies, (1, gemm)], sum(sizes))
