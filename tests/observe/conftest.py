import asyncio

import pytest

from asyncstreams._environment import wall
from asyncstreams._testing.virtual_time import VirtualClock
from tests.observe.rig import Rig


@pytest.fixture
async def rig(tmp_path):
    rig = Rig(tmp_path)
    yield rig
    await rig.close()


@pytest.fixture
async def fast_rig(tmp_path):
    """Its clock jumps ahead whenever the loop would wait."""
    with VirtualClock(asyncio.get_running_loop()) as clock:
        clock.autojump = True
        rig = Rig(tmp_path)
        now = asyncio.get_running_loop().time
        epoch = wall() - 1000 * now()
        rig.wall = lambda: int(epoch + 1000 * now())
        yield rig
        await rig.close()
