from contextlib import asynccontextmanager

import pytest

from asyncstreams import Topology
from asyncstreams.testing import Harness


@pytest.fixture
def deploy(tmp_path):
    """Runs one topology after another on the same topics and local files."""
    cluster = Harness(Topology("app"))._cluster

    @asynccontextmanager
    async def run(topology):
        harness = Harness(topology, start=10**9, state_dir=tmp_path)
        harness._cluster = cluster
        async with harness:
            yield harness

    return run
