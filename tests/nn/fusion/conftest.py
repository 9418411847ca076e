import warnings

import pytest

import cutlass_conv as cc


@pytest.fixture(autouse=True)
def _fused_or_failed():
    """A model whose fused result is wrong runs unfused, with a warning, and would pass."""
    with warnings.catch_warnings():
        warnings.simplefilter("error", cc.FallbackWarning)
        yield
