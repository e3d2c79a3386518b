"""cp.async, ldmatrix and mma.sync, as twins and as PTX: their layouts, their faults and their bank conflicts."""

import re

import numpy as np
import pytest
from runtime.simulator.kernels import assert_cites
from runtime.simulator.tile_kernels import SHARED, SOURCE, as_ptx, check_ldmatrix, check_mma, check_pipeline, run, twins

from opgen.errors import CheckError
from opgen.runtime.simulator import translation
from opgen.specs.attention import attention
from opgen.specs.experts import moe


@pytest.fixture(params=[twins, as_ptx])
def module(request):
    return request.param()


@pytest.mark.parametrize("kind", ["bf16", "f16"])
def test_mma_has_the_layouts_of_cutlass(module, kind):
    check_mma(module, kind)


@pytest.mark.parametrize("transposed", [False, True])
def test_ldmatrix_has_the_layouts_of_cutlass_and_an_absent_row_is_zero(module, transposed):
    check_ldmatrix(module, transposed)


def test_a_pipeline_of_two_stages(module):
    check_pipeline(module)


FAULTS = {
    "misaligned target": (1, ["copy_b"], "misaligned 16-byte store at byte 8 of shared `b_tile`"),
    "misaligned source": (2, ["copy_b"], "misaligned 16-byte load at byte 8 of `x`"),
    "copy into the next array": (4, ["first"], "out-of-bounds 16-byte store at byte 3088 of shared `a_tile`"),
    "no wait": (8, ["multiply", "next"], "premature 16-byte load at byte 1536 of shared `a_tile`"),
    "no barrier after the wait": (16, ["multiply"], "uninitialized 16-byte load at byte 1584 of shared `a_tile`"),
    "copy over a stage in use": (32, ["next", "multiply"], "racing 16-byte store at byte 384 of shared `a_tile`"),
    "misaligned ldmatrix": (64, ["multiply"], "misaligned 16-byte load at byte 8 of shared `a_tile`"),
    "ldmatrix from the next array": (128, ["multiply"], "out-of-bounds 16-byte load at byte 3072 of shared `a_tile`"),
    "two products": (256, ["multiply", "odd"], "divergent mma or ldmatrix: thread 1 waits at another call"),
    "no barrier, and the copier runs first": (512, ["peek", "last_wait"], "racing 2-byte load at byte 1536"),
    "source past the end": (1024, ["next"], "out-of-bounds 16-byte load at byte 3584 of `x`"),
    "mma without a lane": (2048, ["mma"], "divergent mma or ldmatrix: thread 7 has returned"),
}


@pytest.mark.parametrize(("bugs", "marks", "words"), FAULTS.values(), ids=FAULTS)
def test_a_fault_is_reported_at_the_kernels_line(bugs, marks, words):
    with pytest.raises(CheckError) as error:
        check_pipeline(twins(), bugs)
    assert_cites(error, marks, words, SOURCE)


@pytest.mark.parametrize("name", [name for name in FAULTS if "next array" not in name])
def test_the_fault_is_reported_in_the_ptx_too(name):
    bugs, _, words = FAULTS[name]
    with pytest.raises(CheckError, match=words.split()[0]):
        check_pipeline(as_ptx(), bugs)


@pytest.mark.parametrize("op", [attention, moe])
def test_the_sanitizer_knows_the_bounds_of_each_array_that_the_compiler_declares(op):
    source = op.specialize(**op.examples[0]).source
    code, _ = translation.translate(source, checked=True)
    assert code.count("SIMT_PART(") == source.count("dynamic_shared<") > 0


def test_an_array_must_lie_within_the_launchs_bytes():
    with pytest.raises(CheckError, match=r"misplaced array: `b_tile` has bytes 3072 to 3839 .* 3824 bytes"):
        check_pipeline(twins(), 0, SHARED - 16)


def test_arrays_must_not_overlap():
    with pytest.raises(CheckError, match="misplaced array: `b_tile` has bytes 3056 to"):
        check_pipeline(twins(SOURCE.replace("+ 3072", "+ 3056")), 0)


@pytest.mark.parametrize(
    ("words", "stride", "sharing", "conflicts"),
    [
        (1, 1, 1, 0),
        (1, 33, 1, 0),
        (1, 2, 1, 1 + 1),
        (1, 32, 1, 31 + 31),
        (1, 32, 8, 3 + 3),  # lanes that load one word share a turn
        (2, 2, 1, 0 + 1),
        (2, 4, 1, 2 * 1 + 3),
        (4, 4, 1, 0 + 3),
        (4, 8, 1, 4 * 1 + 7),
    ],
)
def test_bank_conflicts_of_a_store_and_a_scalar_load(words, stride, sharing, conflicts):
    y = np.empty(32, np.float32)
    assert run(twins(), "strided", 32, y, y, words, stride, sharing).bank_conflicts == conflicts


@pytest.mark.parametrize(("stride", "turns"), [(72, 1), (40, 1), (32, 4), (64, 8)])
def test_only_an_unpadded_tile_has_bank_conflicts(module, stride, turns):
    x = np.zeros(256, np.uint16)
    assert run(module, "one_ldmatrix", 32, x, x.copy(), False, stride).bank_conflicts == 2 * 4 * (turns - 1)


def conflicts(specialized, **sizes):
    """Of each kernel that runs on tensor cores."""
    names = re.findall(r'on tensor cores\n(?://.*\n)*extern "C".* (\w+)\(', specialized.source)
    return [launch.traffic.bank_conflicts for launch in specialized.profile(**sizes) if launch.name in names]


@pytest.mark.parametrize("dim", [64, 128])
def test_causal_attention_has_no_bank_conflicts(dim):
    specialized = attention.specialize(**dict.fromkeys("qkv", f"bf16[1, 1, 200, {dim}]"), causal=True)
    assert conflicts(specialized) == [0] * 3


def test_the_experts_have_no_bank_conflicts():
    signature = moe.examples[0] | {"expert": 2, "feature": 256, "hidden": 256}
    assert conflicts(moe.specialize(**signature), rows=40) == [0] * 9
