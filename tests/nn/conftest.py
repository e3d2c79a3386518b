import pytest

import opgen as og


@pytest.fixture(autouse=True)
def reference_backend():
    """These tests are about how modules arrange an op's arguments. The ops' kernels have their own."""
    with og.config(backend="reference"):
        yield
