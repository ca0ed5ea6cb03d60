"""Three checkpoints in a row for each record. The output says how many milliseconds each took."""

import asyncio
import os
import time

from asyncstreams import Context, Record, Topology

SECONDS = float(os.environ.get("BENCH_SECONDS", 0))
JOURNAL = os.environ.get("BENCH_JOURNAL")
journal = os.open(JOURNAL, os.O_WRONLY | os.O_APPEND | os.O_CREAT) if JOURNAL else None


async def call(number: int, name: str) -> str:
    if journal:
        os.write(journal, f"called {number} {name}\n".encode())
    if SECONDS:
        await asyncio.sleep(SECONDS)
    return f"{number:0100}"


async def handle(record: Record[str, int], ctx: Context[list[float]]) -> None:
    took = []
    for name in ("plan", "act", "answer"):
        began = time.perf_counter()
        await ctx.checkpoint(name, call, record.value, name)
        took.append(1000 * (time.perf_counter() - began))
        if journal:
            os.write(journal, f"durable {record.value} {name}\n".encode())
    ctx.emit(took)


topology = Topology("checkpoints", concurrency=1000)
source = topology.source(os.environ["BENCH_SOURCE"], value=int)
source.process(handle, checkpoint=True, name="handle").sink(os.environ["BENCH_SINK"])
