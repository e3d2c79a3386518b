"""Random specs, shapes, dtypes and strides. `python tests/fuzz FIRST COUNT` runs many more, by seed."""

import pytest
from fuzz.trial import try_spec
from hypothesis import HealthCheck, given, note, seed, settings, strategies

SPECS_PER_SHARD = 25


@pytest.mark.parametrize("shard", range(2))
def test_kernels_match_the_reference_and_gradients_match_differences(shard):
    @seed(shard)
    @settings(max_examples=SPECS_PER_SHARD, deadline=None, database=None, suppress_health_check=list(HealthCheck))
    @given(strategies.randoms(use_true_random=True))
    def holds(random):
        try_spec(random, note)

    holds()
