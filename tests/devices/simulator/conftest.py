import pytest

from cutlass_conv.devices.simulator.runtime import load_runtime
from tests.devices.simulator.snippets import Snippets


@pytest.fixture
def ptx(tmp_path, monkeypatch):
    """Runs hand-written PTX, which needs no compiler. Its translations stay out of the cache."""
    load_runtime()
    monkeypatch.setenv("CUTLASS_CONV_CACHE", str(tmp_path / "cache"))
    return Snippets(tmp_path)
