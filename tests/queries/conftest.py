import pytest

from asyncstreams._state import scanning
from tests.observe.conftest import rig

__all__ = ["rig"]


@pytest.fixture
def small_pages(monkeypatch):
    monkeypatch.setattr(scanning, "PAGE_ROWS", 7)
