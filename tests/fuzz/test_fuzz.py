"""Random specs, shapes, dtypes and strides. `python tests/fuzz FIRST COUNT` runs many more, by seed."""

import random

import pytest
from fuzz.trial import try_spec
from hypothesis import HealthCheck, given, note, seed, settings, strategies

SPECS_PER_SHARD = 25


@pytest.mark.parametrize("shard", range(2))
def test_kernels_match_the_reference_and_gradients_match_differences(shard):
    @seed(shard)
    @settings(max_examples=SPECS_PER_SHARD, deadline=None, database=None, suppress_health_check=list(HealthCheck))
    @given(strategies.integers(3000 + 1000 * shard, 3999 + 1000 * shard))
    def holds(number):  # which `python tests/fuzz NUMBER 1` runs again
        try_spec(random.Random(number), note)

    holds()
