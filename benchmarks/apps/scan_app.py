"""Keeps its source as a table. When the file `begin` appears, it scans that and writes what it found to `found`."""

import asyncio
import json
import os
import time
from pathlib import Path

from asyncstreams import Topology

topology = Topology(os.environ["BENCH_GROUP"], brokers=os.environ["BENCH_BROKERS"])
rows = topology.table(os.environ["BENCH_SOURCE"], value=int)


async def main() -> None:
    async with topology.running() as app:
        while not Path("begin").exists():
            await asyncio.sleep(0.1)
        began, cpu = time.perf_counter(), time.process_time()
        count = total = 0
        async for _, value in app.scan(rows):
            count += 1
            total += value
        Path("finding").write_text(json.dumps([count, total, time.perf_counter() - began, time.process_time() - cpu]))
        Path("finding").rename("found")
        await asyncio.Event().wait()


asyncio.run(main())
