"""`router_weights`: its values and gradient, and what invalid or extreme input does."""

import numpy as np
import pytest
import torch
from library.against_torch import FLOATS, assert_close, assert_matches, assert_same_bits, integers, normal, run, wide

import opgen as og
from opgen.specs.router import router_weights

each_flag = pytest.mark.parametrize("softmax, renormalize", [(s, r) for s in (True, False) for r in (False, True)])


def oracle(logits, ids, scale=1.0, softmax=True, renormalize=False):
    weights = (logits.softmax(-1) if softmax else logits.sigmoid()).gather(-1, ids)
    return scale * (weights / weights.sum(-1, keepdim=True) if renormalize else weights)


def tokens(rows=9, experts=60, slots=4, dtype="float32"):
    return normal((rows, experts), dtype, scale=2), integers((rows, slots), experts)


@each_flag
@pytest.mark.parametrize(
    "experts, slots, dtype",
    [
        *((60, 4, dtype) for dtype in FLOATS),
        *((8, 2, "bfloat16"), (128, 8, "bfloat16"), (256, 8, "bfloat16"), (384, 40, "float16")),
        *((5, 1, "float32"), (128, 8, "float32"), (384, 40, "float32"), (256, 8, "float64")),
    ],
)
def test_matches_pytorch(experts, slots, dtype, softmax, renormalize):
    flags = {"softmax": softmax, "renormalize": renormalize}
    for rows in (0, 1, 263 if experts <= 8 else 37):
        logits, ids = tokens(rows, experts, slots, dtype)
        # A peaked row's gradient is a small difference of terms as large as scale * cotangent.
        weights, _ = assert_matches(router_weights, oracle, logits=logits, ids=ids, scale=2.5, **flags, terms=0.25)
        assert weights.dtype == wide(dtype)


@pytest.mark.parametrize("dtype", ["int8", "int16", "int32", "uint8", "uint16", "uint32", "uint64"])
def test_ids_of_any_integer_dtype(dtype):
    logits, ids = tokens(experts=8, slots=2)
    ids = ids.astype(dtype)
    assert_matches(router_weights, oracle, logits=logits, ids=ids)
    ids[3, 1] = np.iinfo(dtype).max
    assert np.isnan(run(router_weights, logits, ids)[0]).any(-1).nonzero()[0].tolist() == [3]


@pytest.mark.parametrize("leading", [(), (2, 3), (2, 0, 3)])
def test_any_leading_axes(leading):
    assert_matches(router_weights, oracle, logits=normal((*leading, 60)), ids=integers((*leading, 4), 60))


def assert_only_this_row_is_nan(row, spoiled, clean, flags):
    cotangent = normal(clean[1].shape, seed=1)
    got, got_grads = run(router_weights, *spoiled, **flags, cotangent=cotangent)
    want, want_grads = run(router_weights, *clean, **flags, cotangent=cotangent)
    for result, expected in [(got, want), (got_grads["logits"], want_grads["logits"])]:
        assert np.isnan(result[row]).all()
        assert np.isfinite(expected).all()
        assert_same_bits(np.delete(result, row, 0), np.delete(expected, row, 0))


@each_flag
@pytest.mark.parametrize("bad", [-1, 60, 2**32 + 1, -(2**63)])
def test_an_id_out_of_range_spoils_its_row_alone(bad, softmax, renormalize):
    logits, ids = tokens()
    spoiled = ids.copy()
    spoiled[4, 2] = bad
    assert_only_this_row_is_nan(4, (logits, spoiled), (logits, ids), {"softmax": softmax, "renormalize": renormalize})


@pytest.mark.parametrize("renormalize", [False, True])
@pytest.mark.parametrize("selected", [False, True])
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_under_softmax_a_nan_or_infinite_logit_spoils_its_row_alone(bad, selected, renormalize):
    logits, ids = tokens()
    ids[4] = [0, 1, 2, 3]
    spoiled = logits.copy()
    spoiled[4, 1 if selected else 59] = bad
    assert_only_this_row_is_nan(4, (spoiled, ids), (logits, ids), {"renormalize": renormalize})


@pytest.mark.parametrize("renormalize", [False, True])
def test_under_sigmoid_unselected_logits_do_not_matter(renormalize):
    logits, ids = tokens()
    ids %= 50
    spoiled = logits.copy()
    spoiled[:, 50:52] = np.nan, np.inf
    flags = {"softmax": False, "renormalize": renormalize, "cotangent": normal(ids.shape)}
    (got, got_grads), (want, want_grads) = (run(router_weights, x, ids, **flags) for x in (spoiled, logits))
    assert_same_bits(got, want)
    assert_same_bits(got_grads["logits"], want_grads["logits"])


@each_flag
def test_masked_experts_have_weight_zero(softmax, renormalize):
    logits, ids = tokens()
    logits[:, 30:] = -np.inf
    ids[:, 0], ids[:, 3] = 7, 45
    flags = {"softmax": softmax, "renormalize": renormalize}
    weights, _ = assert_matches(router_weights, oracle, logits=logits, ids=ids, **flags, terms=0.25)
    assert not weights[:, 3].any()


@each_flag
def test_repeated_ids_accumulate(softmax, renormalize):
    logits, _ = tokens(rows=4)
    ids = np.array([[7, 7, 7, 7], [7, 59, 7, 59], [0, 1, 2, 0], [5, 5, 6, 7]])
    assert_matches(router_weights, oracle, logits=logits, ids=ids, softmax=softmax, renormalize=renormalize, terms=0.25)


@each_flag
def test_unselected_experts_have_a_gradient_only_through_softmaxs_denominator(softmax, renormalize):
    logits, ids = tokens()
    _, grads = run(router_weights, logits, ids, softmax=softmax, renormalize=renormalize, cotangent=normal(ids.shape))
    unselected = (np.arange(60) != ids[..., None]).all(1)
    assert ((grads["logits"][unselected] != 0) == (softmax and not renormalize)).all()


def oracle_in_logarithms(logits, ids, softmax, renormalize):
    logs = (logits.log_softmax(-1) if softmax else torch.nn.functional.logsigmoid(logits)).gather(-1, ids)
    return logs.softmax(-1) if renormalize else logs.exp()


@each_flag
@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_logits_of_ten_thousand_do_not_overflow(dtype, softmax, renormalize):
    logits = np.tile(np.array([1e4, -1e4, 1e4, -1e4, 0, 0, 1e4, -1e4], dtype), (4, 1))
    ids = np.array([[0, 2], [0, 1], [1, 3], [4, 7]])
    flags = {"softmax": softmax, "renormalize": renormalize}
    assert_matches(router_weights, oracle_in_logarithms, logits=logits, ids=ids, **flags, terms=0.25)


@pytest.mark.parametrize("softmax", [True, False])
@pytest.mark.parametrize("gap", [50, 92, 110, 1000])
def test_renormalized_weights_survive_underflow(gap, softmax):
    logits, ids = np.float32([-gap, -gap - 1, 0, 0, 0, 0, 0, 0]), np.array([0, 1])
    weights, grads = run(router_weights, logits, ids, softmax=softmax, renormalize=True, cotangent=[1, 0])
    assert_close(weights, [0.731059, 0.268941])
    assert_close(grads["logits"], [0.196612, -0.196612, 0, 0, 0, 0, 0, 0])


LOGITS, IDS = tokens()


@pytest.mark.parametrize(
    "wrong, named",
    [
        ({"logits": LOGITS[0, 0, ...]}, "logits"),
        ({"ids": IDS[None]}, "ids"),
        ({"ids": IDS[:1]}, "ids"),
        ({"logits": LOGITS.astype(np.int32)}, "logits"),
        ({"ids": IDS.astype(np.float32)}, "ids"),
        ({"scale": "large"}, "scale"),
        ({"softmax": "yes"}, "softmax"),
        ({"renormalise": True}, "renormalise"),
    ],
)
def test_a_wrong_argument_is_named(wrong, named):
    with pytest.raises(og.ArgumentError, match=named):
        router_weights(**{"logits": LOGITS, "ids": IDS} | wrong)


def test_host_and_device_arrays_do_not_mix():
    cupy = pytest.importorskip("cupy")
    with pytest.raises(og.ArgumentError, match="ids"):
        router_weights(cupy.asarray(LOGITS), IDS)
