"""Makes one call for each record, of 50 to 150 ms, in 200 slots. A value is a tenant and the time of its sending."""

import asyncio
import os
import random
import time

from asyncstreams import Topology


async def call(value: tuple[str, float]) -> tuple[str, float]:
    """Returns the tenant and the record's latency in milliseconds."""
    await asyncio.sleep(random.uniform(0.05, 0.15))
    tenant, sent_at = value
    return tenant, 1000 * (time.time() - sent_at)


topology = Topology(os.environ["BENCH_GROUP"], concurrency=200)
source = topology.source(
    os.environ["BENCH_SOURCE"], value=tuple[str, float], tenant=lambda value: value[0], overflow="park"
)
source.map(call).sink(os.environ["BENCH_SINK"])
