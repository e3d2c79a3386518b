"""What to write in a spec for a word that another array library has."""

_CAST = 'og.cast(x, "float32"), or just x: floats are computed in the compute dtype'
_AXES = "og.split, og.merge or og.rename. Axes match by name, so nothing needs to be transposed or expanded"
_INSTEAD = {
    "x ** 2": "square",
    "x ** y": "pow power",
    "1 / x": "reciprocal",
    "og.size(axis) or x.axes": "shape ndim dim numel",
    _CAST: "float half double to astype type_as dtype",
    _AXES: "reshape view flatten permute transpose T squeeze unsqueeze expand expand_dims",
    "og.clip": "clamp",
    "og.where": "masked_fill",
    "og.stop_gradient": "detach",
    "og.top_k": "topk sort",
    "og.concat": "cat concatenate",
    "og.dot": "matmul einsum",
    "og.scan": "cumprod cummax cummin",
    "og.sqrt(og.var(x, axis))": "std",
    "og.sqrt(og.sum(x * x, axis))": "norm",
}


def instead_of(word: str) -> str | None:
    return next((f"Use {advice}." for advice, words in _INSTEAD.items() if word in words.split()), None)


def for_method(name: str) -> str:
    import opgen

    same = f"Use the function og.{name}." if name in opgen.__all__ else "opgen's words are functions, as in og.exp(x)."
    return f"a traced tensor has no attribute {name!r}. {instead_of(name) or same}"


def for_foreign(error: Exception) -> str:
    """The end of the message for an error that is not opgen's."""
    other_library = isinstance(error, TypeError) and any(sign in str(error) for sign in ("ufunc", "not Tensor"))
    return (
        ". A spec's tensors are traced: use opgen's functions, such as og.exp for np.exp or torch.exp." * other_library
    )
