import asyncio

import pytest

from asyncstreams._testing.virtual_time import VirtualClock
from tests.runtime.fleet import Fleet


@pytest.fixture
async def fleet(tmp_path):
    """An empty in-memory cluster, on a clock that jumps whenever everything waits."""
    with VirtualClock(asyncio.get_running_loop()) as clock:
        clock.autojump = True
        fleet = Fleet(tmp_path)
        try:
            yield fleet
        finally:
            await fleet.close()
