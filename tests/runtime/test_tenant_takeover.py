"""A task with tenants that is taken over by a worker with less room for it."""

import asyncio

from asyncstreams import Topology
from tests.runtime.apps import noting
from tests.runtime.fleet import until
from tests.support.checkers import KeyOrder


async def test_no_record_that_was_unfinished_is_parked_while_the_others_come_back(fleet):
    """They go ahead of their keys' queues, so one that started a queue would be overtaken."""
    calls = []
    topology = Topology("app", concurrency=1, session_timeout=3)
    stream = topology.source("in", value=int, tenant=lambda id: "flood", overflow="park")
    stream.map(noting(calls, lambda id: asyncio.sleep(1))).sink("out")
    fleet.cluster.create_topic("in", 1)
    fleet.send(*(str(number % 45) for number in range(90)))
    first = fleet.start(topology, buffer_records=400)
    await until(lambda: fleet.offset())
    await first.crash()
    fleet.start(topology, buffer_records=100)
    await fleet.drained(within=200)
    fleet.history(calls).check(KeyOrder())
