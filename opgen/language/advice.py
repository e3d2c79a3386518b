"""What to write in a spec for a misspelt word, or for a habit from NumPy, PyTorch or JAX."""

import difflib
import inspect
import re
from collections.abc import Sequence
from typing import Any

_CAST = 'og.cast(x, "float32"), or just x: floats are computed in the compute dtype'
_AXES = "og.split, og.merge or og.rename. Axes match by name, so nothing needs to be transposed or expanded"
_INSTEAD = {
    "x ** 2": "square",
    "x ** y": "pow power",
    "1 / x": "reciprocal",
    "the operators + - * /": "add sub subtract mul multiply div divide true_divide neg negative",
    "the operators & | ^ ~": "logical_and logical_or logical_xor logical_not",
    "the operator %": "mod remainder",
    "og.size(axis) or x.axes": "shape ndim dim numel",
    _CAST: "float half double long int to astype type_as dtype",
    _AXES: "reshape view flatten permute transpose T squeeze unsqueeze expand expand_dims",
    "x itself: a traced tensor is a value, and is never changed": "clone copy contiguous",
    "og.abs(x)": "absolute fabs",
    "og.asin(x)": "arcsin",
    "og.acos(x)": "arccos",
    "og.atan(x)": "arctan",
    "og.atan2(a, b)": "arctan2",
    "og.log1p(2 * x / (1 - x)) / 2": "atanh arctanh",
    "og.log(x + og.hypot(x, 1)), which suits x >= 0": "asinh arcsinh",
    "og.log(x + og.sqrt((x - 1) * (x + 1)))": "acosh arccosh",
    "og.roll(a, axis, -1) * og.roll(b, axis, 1) - og.roll(a, axis, 1) * og.roll(b, axis, -1)": "cross",
    "og.log(og.cumsum(og.exp(x - peak), axis)) + peak, or a scan of og.logaddexp": "logcumsumexp",
    "a few steps of Newton's method on og.erf": "erfinv",
    "og.lgamma(x)": "gammaln",
    "og.digamma(x)": "psi",
    "og.sigmoid(x)": "expit",
    "og.log_sigmoid(x)": "logsigmoid",
    "og.log(x) / math.log(10)": "log10",
    "og.abs(x) == math.inf": "isinf",
    "og.clip(x, low, high)": "clamp clamp_min clamp_max",
    "og.where(condition, a, b)": "masked_fill nan_to_num",
    "og.where on og.arange(axis)": "tril triu eye one_hot",
    "og.stop_gradient(x)": "detach",
    "og.full(value, axes), or just the number": "zeros ones zeros_like ones_like full_like",
    "og.max(x, axis)": "amax",
    "og.min(x, axis)": "amin",
    "og.top_k(x, axis, k, into)": "topk",
    "og.sort(x, axis)[1]": "argsort",
    "og.gather(x, axis, ids)": "take take_along_axis take_along_dim index_select embedding",
    "og.scatter_add(x, ids, over, into) or og.scatter_max": "scatter scatter_reduce index_add segment_sum bincount",
    "og.concat(xs, axis, into)": "cat concatenate",
    "og.unstack(x, axis)": "unbind",
    "og.slice(x, axis, start, stop, into)": "narrow chunk",
    "og.dot(a, b, axis)": "matmul einsum mm bmm tensordot linear",
    "-og.cummax(-x, axis)": "cummin",
    "og.sqrt(og.var(x, axis))": "std",
    "og.norm(x, axis)": "linalg",
    "og.uniform(key, axes)": "rand rand_like",
    "og.normal(key, axes)": "randn randn_like",
}
_WORDS_ARE_FUNCTIONS = "opgen's words are functions, as in og.exp(x)."


def _vocabulary() -> dict[str, Any]:
    import opgen

    return {name: vars(opgen).get(name) for name in opgen.__all__}


def _usage(word: str, *, every: bool = False) -> str:
    """A call of one of our words, with the parameters that it needs, or with `every` one."""
    function = _vocabulary()[word]
    if not inspect.isfunction(function):
        return f"og.{word}"
    parameters = inspect.signature(function).parameters.values()
    return f"og.{word}({', '.join(p.name for p in parameters if every or p.default is p.empty)})"


def for_word(word: str) -> str | None:
    """How to say in opgen what another library calls `word`; or else the nearest spelling that we have."""
    ours = _vocabulary()
    theirs = {name: advice for advice, names in _INSTEAD.items() for name in names.split()}
    for spelling in (word, word.rstrip("_")):  # PyTorch's in-place methods
        if spelling in ours or spelling in theirs:
            return f"Use {theirs.get(spelling) or _usage(spelling)}."
    nearest = difflib.get_close_matches(word, ours, n=1)
    return f"Did you mean og.{nearest[0]}?" if nearest else None


def _by_name(axes: Sequence[str]) -> str:
    return f' Axes go by name, and this tensor has "{" ".join(axes)}".'


def for_method(name: str, axes: Sequence[str]) -> str:
    advice = (None if name.startswith("_") else for_word(name)) or _WORDS_ARE_FUNCTIONS
    return f"a traced tensor has no attribute {name!r}. {advice}{_by_name(axes) * ('axis' in advice)}"


def for_function(library: str, name: str) -> str:
    advice = for_word(re.sub("^(linalg_|special_|vector_)+", "", name)) or _WORDS_ARE_FUNCTIONS
    return f"{library}'s {name} cannot take a traced tensor. {advice}"


def for_position(position: int, axes: Sequence[str]) -> str:
    """For an axis that is given by its number. `axes` may hold `...`, past which no position is known."""
    passed = axes[position:] if position < 0 else axes[: position + 1]
    known = -len(axes) <= position < len(axes) and "..." not in passed
    if not -len(axes) <= position < len(axes) and position > 0:
        return f'an axis is a name, not {position}. og.axis("name", {position}) makes one of that size.'
    return f"an axis is a name, not {position}. Use {f'{axes[position]!r} or ' if known else ''}x.axes[{position}]."


def for_index(index: object, axes: Sequence[str]) -> str:
    items = [item for item in (index if isinstance(index, tuple) else (index,)) if not _whole(item)]
    last = isinstance(index, tuple) and len(items) == 1 and index[-1] is items[0] and any(x is ... for x in index)
    axis = f'"{axes[-1]}"' if last and axes and axes[-1] != "..." else "axis"
    advice = "og.gather(x, axis, ids), og.slice or og.unstack"
    if any(item is None for item in items):
        advice = "the tensor as it is, since axes broadcast by name; og.rename gives a second copy of an axis"
    elif len(items) == 1 and isinstance(items[0], slice):
        start, stop, step = items[0].start, items[0].stop, items[0].step
        stepped = f"og.flip(x, {axis})" if isinstance(step, int) and step == -1 else f"og.split(x, {axis}, ...)"
        advice = f"og.slice(x, {axis}, {start}, {stop}, into)" if step is None else stepped
    elif len(items) == 1 and isinstance(items[0], int):
        advice = f"og.unstack(x, {axis})[{items[0]}], or og.gather(x, axis, ids)"
    return f"a traced tensor has no positions to index. Use {advice}.{_by_name(axes)}"


def _whole(item: object) -> bool:
    return item is ... or (isinstance(item, slice) and item.start is item.stop is item.step is None)


def for_foreign(error: Exception) -> str:
    """The end of the message for an error that is not opgen's."""
    if isinstance(error, AttributeError) and isinstance(error.obj, tuple) and error.name in ("values", "indices"):
        return ". og.sort and og.top_k give a plain pair: write `values, ids = ...`."
    if not isinstance(error, TypeError):
        return ""
    if "'Tensor' has no len()" in str(error):
        return ". Use og.size(axis)."
    called = re.match(r"(\w+)\(\) (got an unexpected keyword|missing \d+ required|takes)", str(error))
    if called and called[1] in _vocabulary():
        usage = _usage(called[1], every="keyword" in called[2])
        return f". Use {usage}." + " Axes go by name, and broadcast by name with no keepdim." * ("axis" in usage)
    other_library = any(sign in str(error) for sign in ("ufunc", "not Tensor", "language.tensor.Tensor"))
    return ". A spec's tensors are traced: use opgen's functions, such as og.exp for np.exp." * other_library
