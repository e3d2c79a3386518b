"""Random specs, shapes, dtypes and strides. `python tests/fuzz FIRST COUNT` runs many more, by seed."""

import random

import pytest
from fuzz.trial import small_seeds, try_spec


@pytest.mark.parametrize("seed", small_seeds(3000, 20))
def test_kernels_match_the_reference_and_gradients_match_differences(seed):
    try_spec(random.Random(seed), print)


@pytest.mark.parametrize("seed", small_seeds(0, 3, products=True))
def test_products_in_chunks(seed):
    try_spec(random.Random(seed), print, products=True)
