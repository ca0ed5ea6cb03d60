"""A call that always fails, and is tried again a day later."""

import os

from asyncstreams import Retry, Topology

DAY = 86_400


async def deliver(payload: bytes) -> None:
    raise ConnectionError("the endpoint is down")


topology = Topology("retries")
source = topology.source(os.environ["BENCH_SOURCE"], value=bytes, overflow="park")
source.for_each(deliver, retry=Retry(5, delay=DAY, max_delay=7 * DAY))
