"""The executor itself: single instructions against the ISA's definitions, whole warps, and what it refuses."""

import struct

import numpy as np
import pytest

import ptx
from opgen.errors import CheckError
from opgen.runtime.simulator import Buffer

ALL, NAN = 0xFFFFFFFF, 0x7FFFFFFF


def f32(x):
    return int.from_bytes(struct.pack("f", x), "little")


def kernel_text(body, name="k"):
    """Each thread runs `body`, with its index in %t, and stores the low 32 bits of %d."""
    return f"""
    .visible .entry {name}(.param .u64 out) {{
        .reg .b64 %a, %w; .reg .b32 %t, %d, %e; .reg .pred %p, %q;
        ld.param.u64 %a, [out]; mov.u32 %t, %tid.x; mad.wide.u32 %a, %t, 4, %a;
        {body}
        st.global.u32 [%a], %d;
    }}"""


def run(module, name="k", threads=32):
    out = np.zeros(threads, np.uint32)
    buffers = [Buffer("out", out.ctypes.data, out.nbytes, writable=True, must_write=True)]
    module.kernel(name).launch_packed(1, threads, [struct.pack("Q", out.ctypes.data)], buffers)
    return out.tolist()


HIGH, FLAG = "mov.b64 {_, %d}, %w;", "selp.u32 %d, 1, 0, %p;"
# The result, or a function that gives it for each lane.
CASES = {
    "mul.hi.s32 %d, -2, 3;": ALL,
    "mul.hi.u32 %d, -2, 3;": 2,
    f"mul.wide.s32 %w, -2, 3; {HIGH}": ALL,
    f"mul.hi.u64 %w, -1, 0x300000001; {HIGH}": 3,
    "div.s32 %d, -7, 2;": -3 & ALL,
    "div.s32 %d, 0x80000000, -1;": 0x80000000,
    "rem.s32 %d, -7, 2;": ALL,
    "add.cc.u32 %e, -1, 1; addc.u32 %d, 5, 0;": 6,
    "sub.cc.u32 %e, 0, 1; subc.cc.u32 %e, 0, 0; subc.u32 %d, 5, 0;": 4,
    "mad.lo.cc.u32 %e, -1, 1, 1; madc.hi.u32 %d, -1, 4, 10;": 14,
    "shl.b32 %d, 1, 32;": 0,
    "shr.s32 %d, -8, 40;": ALL,
    "shr.u32 %d, -8, 40;": 0,
    "shf.l.wrap.b32 %d, 0x12345678, 0x9abcdef0, 40;": 0xBCDEF012,
    "shf.r.clamp.b32 %d, 0x12345678, 0x9abcdef0, 40;": 0x9ABCDEF0,
    "bfe.s32 %d, 0xa50, 4, 8;": 0xFFFFFFA5,
    "bfe.u32 %d, 0xf0000000, 30, 8;": 3,
    "bfi.b32 %d, 0xfab, 0x11111111, 8, 8;": 0x1111AB11,
    "bfind.s32 %d, -5;": 2,
    "clz.b32 %d, 0;": 32,
    "brev.b32 %d, 6;": 0x60000000,
    "prmt.b32 %d, 0x33221180, 0x77665544, 0x7189;": 0x7711FF00,
    "lop3.b32 %d, 0xf0, 0xcc, 0xaa, 0x1a;": 0x1A,
    "mov.b32 %d, {0x1234, 0xabcd};": 0xABCD1234,
    "{ .local .b8 x[1]; st.local.u8 [x], 0x80; ld.local.s8 %d, [x]; }": 0xFFFFFF80,
    "mov.b32 %d, 1; { .reg .b32 %d; mov.b32 %d, 2; }": 1,
    "list: .branchtargets A, B; and.b32 %e, %t, 1; mov.b32 %d, 7; brx.idx %e, list; A: mov.b32 %d, 8; B:": (
        lambda lane: 8 - lane % 2
    ),
    f"setp.ne.f32 %p, 0f7FC00000, 1.0; {FLAG}": 0,
    f"setp.neu.f32 %p, 0f7FC00000, 1.0; {FLAG}": 1,
    f"setp.eq.ftz.f32 %p, 0f00000001, 0.0; {FLAG}": 1,
    f"setp.lo.u32 %q|%p, -1, 0; {FLAG}": 1,
    f"setp.eq.u32 %q, 0, 1; setp.lt.and.s32 %p, -1, 0, !%q; {FLAG}": 1,
    "add.f32 %d, 0f7F800000, 0fFF800000;": NAN,
    "add.rp.f32 %d, 1.0, 0f00000001;": f32(1) + 1,
    "mul.rm.f32 %d, 0fBF800001, 0f3F800001;": 0xBF800003,
    "fma.rz.f32 %d, 1.0, 1.0, 0f80000001;": f32(1) - 1,
    "div.rz.f32 %d, 1.0, 3.0;": f32(1 / 3) - 1,
    "mul.f32 %d, 0f80800000, 0.5;": 0x80400000,
    "mul.ftz.f32 %d, 0f80800000, 0.5;": 0x80000000,
    "cvt.sat.f32.f32 %d, 0f7FC00000;": 0,
    "max.f32 %d, 0fFFC00000, 2.0;": f32(2),
    "max.NaN.f32 %d, 0fFFC00000, 2.0;": NAN,
    "max.f32 %d, -0.0, 0.0;": 0,
    "min.NaN.f32 %d, 0.0, -0.0;": 0x80000000,
    "copysign.f32 %d, -1.0, 2.0;": f32(-2),
    "cvt.rni.s32.f32 %d, 2.5;": 2,
    "cvt.rmi.f32.f32 %d, -2.5;": f32(-3),
    "cvt.rzi.u32.f32 %d, -2.5;": 0,
    "cvt.rzi.s32.f32 %d, 1.0e20;": 0x7FFFFFFF,
    "cvt.rzi.s32.f32 %d, 0f7FC00000;": 0,
    f"cvt.rzi.s64.f32 %w, 0f7FC00000; {HIGH}": 0x80000000,
    "cvt.rz.f32.u32 %d, -1;": f32(2**32) - 1,
    "cvt.rz.f32.f64 %d, 1.0e300;": 0x7F7FFFFF,
    "cvt.sat.s8.s32 %d, -300;": 0xFFFFFF80,
    "cvt.rn.bf16x2.f32 %d, 1.0, -2.0;": 0x3F80C000,
    "cvt.rz.f16x2.f32 %d, 1.0e6, 0f7FC00000;": 0x7BFF7FFF,
    "mov.b32 %e, 0x3c004000; fma.rn.f16x2 %d, %e, %e, %e;": 0x40004600,
    "ex2.approx.f32 %d, -130.0;": f32(2**-130),
    "ex2.approx.ftz.f32 %d, -130.0;": 0,
    "rsqrt.approx.f32 %d, 0f00000002;": f32(2**74),
    "rsqrt.approx.ftz.f32 %d, 0f00000002;": f32(np.inf),
    "shfl.sync.bfly.b32 %d, %t, 5, 31, -1;": lambda lane: lane ^ 5,
    "shfl.sync.idx.b32 %d, %t, 10, 0x181f, -1;": lambda lane: lane // 8 * 8 + 2,
    "shfl.sync.up.b32 %d, %t, 3, 0x1800, -1;": lambda lane: lane - 3 * (lane % 8 >= 3),
    "shfl.sync.down.b32 %d, %t, 3, 0x181f, -1;": lambda lane: lane + 3 * (lane % 8 < 5),
    f"shfl.sync.down.b32 %d|%p, %t, 3, 31, -1; {FLAG}": lambda lane: lane < 29,
    "setp.lt.u32 %p, %t, 3; vote.sync.ballot.b32 %d, !%p, -1;": ALL - 7,
    f"setp.lt.u32 %p, %t, 3; vote.sync.all.pred %p, %p, -1; {FLAG}": 0,
    f"setp.eq.u32 %p, %t, 7; bar.red.or.pred %p, 0, %p; {FLAG}": 1,
    f"setp.eq.u32 %p, %t, 999; bar.red.or.pred %p, 0, %p; {FLAG}": 0,
    "shr.u32 %e, %t, 2; match.any.sync.b32 %d, %e, -1;": lambda lane: 15 << lane // 4 * 4,
    "sub.s32 %e, %t, 9; redux.sync.max.s32 %d, %e, -1;": 22,
    "sub.s32 %e, %t, 9; redux.sync.max.u32 %d, %e, -1;": ALL,
    "redux.sync.add.s32 %d, %t, -1;": 496,
}

FAULTS = {
    "ld.global.u32 %d, [%a+256];": "out-of-bounds 4-byte load",
    "st.global.v2.u32 [%a+4], {%t, %t};": "misaligned 8-byte store",
    ".shared .b32 s[2]; ld.shared.u32 %d, [s+8];": "out-of-bounds 4-byte load at byte 8 of shared `s`",
    ".shared .b32 s[2]; ld.shared.u32 %d, [s];": "uninitialized",
    ".shared .b32 s[2]; cvta.shared.u64 %w, s; st.u32 [%w], %t;": "racing",
    "setp.lt.u32 %p, %t, 40; @%p bar.sync 0;": "divergent",
    "shr.u32 %e, %t, 5; add.u32 %e, %e, 1; bar.sync %e, 64;": "one group of threads names two barriers",
    "bar.sync 16, 64;": "above 15",
    "trap;": "trap",
}


@pytest.fixture(scope="module")
def run_body():
    names = {body: f"k{number}" for number, body in enumerate([*CASES, *FAULTS])}
    module = ptx.load("".join(kernel_text(body, name) for body, name in names.items()))
    return lambda body, threads: run(module, names[body], threads)


def test_instructions_follow_the_isa(run_body):
    wanted = {body: [x(lane) if callable(x) else x for lane in range(32)] for body, x in CASES.items()}
    assert {body: run_body(body, 32) for body in CASES} == wanted


@pytest.mark.parametrize(("body", "complaint"), FAULTS.items())
def test_a_fault_is_reported_with_its_line(run_body, body, complaint):
    with pytest.raises(CheckError, match=complaint) as caught:
        run_body(body, 64)
    assert body in str(caught.value)


def test_a_block_may_end_inside_a_warp():
    module = ptx.load(
        kernel_text("""
        .shared .b32 s[64];
        mov.u32 %e, s; mad.lo.u32 %d, %t, 4, %e; st.shared.u32 [%d], %t;
        bar.sync 0;
        mov.u32 %d, %ntid.x; sub.u32 %d, %d, %t; mad.lo.u32 %d, %d, 4, %e; ld.shared.u32 %d, [%d+-4];""")
    )
    for threads in (1, 5, 33, 64):
        assert run(module, threads=threads) == list(reversed(range(threads)))


@pytest.mark.parametrize(
    ("body", "name"),
    [
        ("atom.global.add.u32 %d, [%a], 1;", "atom.global.add.u32"),
        ("add.sat.s32 %d, %t, 1;", "add.sat.s32"),
        ("cvt.rn.relu.f16x2.f32 %d, %t, %t;", "cvt.rn.relu.f16x2.f32"),
        ("ld.acquire.gpu.global.u32 %d, [%a];", "ld.acquire.gpu.global.u32"),
        ("max.f32 %d, %t, %t, %t;", "max.f32"),
        ("cp.async.cg.shared.global [%e], [%a], 16, %t;", "cp.async.cg.shared.global"),
        ("mov.u32 %d, %clock;", "%clock"),
        ("call.uni vprintf;", "vprintf"),
    ],
)
def test_what_is_unknown_is_refused_by_name(body, name):
    with pytest.raises(ptx.UnsupportedError, match=f"line 5, in k: unsupported .*`{name}`"):
        ptx.load(kernel_text(body))
