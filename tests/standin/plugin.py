"""The pytest plugin for `scenarios/`. It loads the stand-in before any of them imports torch."""

import pytest

from tests.standin.driver import Driver

_DRIVER = Driver()


@pytest.fixture
def driver():
    _DRIVER.reset()
    yield _DRIVER
    assert _DRIVER.current == -1, "a context was left current"
