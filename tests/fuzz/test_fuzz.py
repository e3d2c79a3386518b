"""Random specs, shapes, dtypes and strides. `python tests/fuzz FIRST COUNT` runs many more, by seed."""

import random

import pytest
from fuzz.trial import try_spec

SLOW = {3009, 3011, 3019}
SEEDS = [*sorted(set(range(3000, 3036)) - SLOW), 3604]  # in the last, a top-k ranks two sums of the same terms


@pytest.mark.parametrize("seed", SEEDS)
def test_kernels_match_the_reference_and_gradients_match_differences(seed):
    try_spec(random.Random(seed), print)
