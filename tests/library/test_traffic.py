"""What the row ops cost at real models' shapes: launches, bytes, spills and compilations."""

from library.row_cases import each_case

import opgen as og


def specialized(case):
    return case.op.specialize(**case.arrays(1), **case.flags)


def ideal_bytes(case, rows):
    """Each input read and each output written once, forward and backward."""
    arrays = case.arrays(1)
    cotangents = case.cotangents(arrays)
    outputs, grads = case.run(arrays, cotangents)

    def total(named):
        return sum(array.nbytes * (rows if name in case.rowwise else 1) for name, array in named.items())

    forward = total(arrays) + sum(y.nbytes * (rows if y.ndim else 1) for y in outputs)
    return forward, forward + total(grads)


@each_case()
def test_launches_and_bytes(case):
    rows = max(2**19 // case.width, 8)
    if "weight" in case.shared:  # each summed gradient goes through partial sums, whose size the batch must outweigh
        rows = 2048 * len(case.shared)
    launches = specialized(case).profile(rows=rows)
    forward, backward = ([launch.bytes_moved for launch in launches if launch.backward == way] for way in (False, True))
    assert 1 <= len(forward) <= case.launches[0]
    assert 1 <= len(backward) <= case.launches[1]
    ideal_forward, ideal_backward = ideal_bytes(case, rows)
    assert sum(forward) <= 1.1 * ideal_forward
    assert sum(backward) <= 1.1 * ideal_backward


@each_case()
def test_no_spills(case):
    kernels = specialized(case).compile(arch="sm_90")
    assert kernels
    assert not {kernel.name: kernel.spill_bytes for kernel in kernels if kernel.spill_bytes}


@each_case()
def test_a_new_batch_or_scalar_compiles_nothing(case):
    counts = []
    for rows, value in [(3, 0.5), (1, 0.0), (8, 1.0), (17, 0.25)]:
        arrays = case.arrays(rows)
        case.run(arrays, case.cotangents(arrays), **({case.scalar: value} if case.scalar else {}))
        counts.append(og.cache_info().compiles)
    assert len(set(counts)) == 1
