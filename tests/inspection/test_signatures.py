"""A signature binds as the call that it describes does."""

import enum
import tracemalloc
from dataclasses import dataclass
from typing import Annotated, Literal, NamedTuple

import ml_dtypes
import numpy as np
import pytest

import opgen as og
from opgen.inspection.signatures import Text, bind
from opgen.specs.dense import LowRank, dense
from opgen.specs.dropout import dropout
from opgen.specs.recurrent import RNNWeights, gru
from opgen.specs.rope import rope
from opgen.specs.router import route, router_weights
from opgen.specs.softmax import softmax

Row = Annotated[og.Float, "... feature"]


class Mode(enum.Enum):
    FAST = "quick"
    EXACT = "slow"


@dataclass
class Layer:
    gain: Annotated[og.Float, "feature"]
    shift: Annotated[og.Float, "feature"] | None = None
    squash: bool = False


class Block(NamedTuple):
    first: Layer
    weight: float


@og.op
def plain(
    x: Row,
    counts: Annotated[og.Int, "..."],
    limit: float,
    mask: Annotated[og.Bool, "feature"] | None = None,
    *,
    mode: og.Comptime[Mode] = Mode.FAST,
    name: og.Comptime[Literal["true", "8"] | None] = None,
    dims: og.Comptime[tuple[int, ...]] = (),
) -> Annotated[og.Float, "..."]:
    return og.sum(x if mask is None else og.where(mask, x, 0), "feature") * counts + limit


@og.op
def stacked(x: Row, layers: list[Layer], block: Block | None = None) -> Annotated[og.Float, "..."]:
    for layer in [*layers, *([block.first] if block else [])]:
        x = x * layer.gain if layer.shift is None else x * layer.gain + layer.shift
    return og.sum(x, "feature")


def binds_like(op, signature, *args, **kwargs):
    return bind(op, signature).match.function is op._bind(args, kwargs)[1].function


def test_a_signature_shares_the_function_of_its_call():
    logits, ids = np.zeros((3, 5, 60), ml_dtypes.bfloat16), np.zeros((3, 5, 4), np.int32)
    assert binds_like(router_weights, {"expert": 60, "slot": 4}, logits, ids)
    assert not binds_like(router_weights, {"expert": 60, "slot": 4}, logits, ids, renormalize=True)
    assert not binds_like(router_weights, {"expert": 61, "slot": 4}, logits, ids)


def test_what_is_left_out_comes_from_the_first_example_and_then_from_defaults():
    assert str(bind(router_weights, {"slot": 2, "renormalize": True})) == (
        "logits=bfloat16[...,128] ids=int32[...,2] scale softmax=True renormalize=True"
    )
    assert str(bind(plain, {"feature": 4})) == ("x=float32[...,4] counts=int64[...] limit mode=Mode.FAST dims=()")


@pytest.mark.parametrize("dtype", ["bf16", "BFloat16", ml_dtypes.bfloat16, np.dtype(ml_dtypes.bfloat16)])
def test_dtypes_have_aliases(dtype):
    assert str(bind(plain, {"feature": 4, "x": dtype})).startswith("x=bfloat16[...,4]")


def test_an_optional_is_given_by_its_dtype_and_left_out_by_none():
    assert "mask=bool[4]" in str(bind(plain, {"feature": 4, "mask": "bool"}))
    assert "bias" in str(bind(dense, {}))
    assert "bias" not in str(bind(dense, {"bias": None}))


def test_an_array_stands_for_itself_and_overrides_the_example():
    assert str(bind(router_weights, {"logits": np.zeros((2, 7), "float16")})).startswith("logits=float16[...,7] ids")
    with pytest.raises(og.ArgumentError, match="expert=9, but axis 'expert' has size 7 in logits"):
        bind(router_weights, {"logits": np.zeros((2, 7)), "expert": 9})


def test_a_huge_signature_takes_no_memory():
    tracemalloc.start()
    bind(plain, {"x": "float32[100000, 1000000]"})
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 10**7


def test_a_structure_stands_for_itself_and_gives_its_sizes_to_other_parameters():
    weight = LowRank(np.zeros((5, 6), "float32"), np.zeros((2, 6), "float32"), np.zeros((5, 2), "float32"))
    x, bias = np.zeros((3, 6), "float32"), np.zeros(5, "float32")
    assert binds_like(dense, {"weight": weight}, x, weight, bias, activation="gelu")
    assert binds_like(dense, {"weight": LowRank, "fan_in": 6, "rank": 2}, x, weight, bias, activation="gelu")


def test_keywords_resize_and_retype_the_structure_of_an_example():
    text = str(bind(gru, {"hidden": 4, "gates": 12, "feature": 3, "forward.w_hh": "f16", "backward": RNNWeights}))
    assert "forward.w_ih=float32[12,3] forward.w_hh=float16[12,4] forward.b_ih=float32[12]" in text
    assert "backward.w_ih=float32[12,3] backward.w_hh=float32[12,4] lengths" in text


def test_lists_and_nested_structures():
    layers = [Layer("f16", "f32", True), Layer]
    text = str(bind(stacked, {"feature": 3, "layers": layers, "block": Block}))
    assert "layers[0].gain=float16[3] layers[0].shift=float32[3] layers[0].squash=True layers[1]=Layer" in text
    assert text.endswith("block.first.gain=float32[3] block.first.squash=False block.weight")
    assert layers[0].gain == "f16"


def test_dots_get_the_rank_that_the_flags_need():
    assert len(bind(dropout, {"dims": (0, 2)}).arguments.shapes[0]) == 3
    assert binds_like(softmax, {"x": "f32[5, 9]", "axis": 0}, np.zeros((5, 2), "float32"), axis=0)
    with pytest.raises(og.ArgumentError, match="axis=2 is out of range"):
        bind(softmax, {"x": "f32[5, 9]", "axis": 2})


@pytest.mark.parametrize(
    ("name", "text", "value"),
    [
        ("mode", "EXACT", Mode.EXACT),
        ("mode", "slow", Mode.EXACT),
        ("mode", "Mode.EXACT", Mode.EXACT),
        ("name", "true", "true"),
        ("name", "8", "8"),
        ("name", "None", None),
        ("dims", "(0,2)", (0, 2)),
        ("dims", "[1]", (1,)),
        ("dims", "1", (1,)),
        ("limit", "inf", float("inf")),
    ],
)
def test_typed_text_is_read_as_what_its_name_accepts(name, text, value):
    assert bind(plain, {"feature": Text("4"), name: Text(text)}).arguments.values[name] == value


@pytest.mark.parametrize(
    ("op", "signature", "message"),
    [
        (router_weights, {"experts": 8}, "no parameter or axis 'experts'. Did you mean 'expert'"),
        (router_weights, {"logits": "bfloat61"}, "Did you mean 'bfloat16'"),
        (router_weights, {"ids": "float32"}, "ids has dtype float32"),
        (router_weights, {"expert": "many"}, "expert is an axis, so it takes a size"),
        (router_weights, {"expert": -1}, "expert is an axis"),
        (router_weights, {"expert": 2**31}, "under 2\\^31"),
        (router_weights, {"expert": 2**70}, "no array can have"),
        (router_weights, {"softmax": 1}, "softmax must be bool"),
        (router_weights, {"logits": None}, "logits must be an array"),
        (plain, {}, "needs the size of axis 'feature'"),
        (plain, {"feature": 4, "mode": Text("EXCT")}, "Did you mean 'EXACT'"),
        (stacked, {"feature": 4}, "needs layers"),
        (dense, {"weight": LowRank}, "needs the size of axis 'rank'"),
        (dense, {"weight": Text("LowRnak")}, "Did you mean 'LowRank'"),
        (rope, {"dim": 64}, "taken as .*half=64"),
        (route, {"k": 500}, "500"),
    ],
)
def test_a_wrong_signature_says_what_is_wrong(op, signature, message):
    with pytest.raises(og.OpgenError, match=message):
        op.specialize(**signature)


def test_a_misspelt_example_is_not_ignored():
    @og.op(examples=[{"featur": 8}])
    def total(x: Row) -> Annotated[og.Float, "..."]:
        return og.sum(x, "feature")

    with pytest.raises(og.ArgumentError, match="'featur', which its first example names"):
        total.specialize(feature=8)
