"""The work that every Python contender does, configured by the BENCH_ variables that the benchmark sets."""

import asyncio
import functools
import os
import time
from collections import defaultdict

import msgspec

BROKERS = os.environ["BENCH_BROKERS"]
GROUP = os.environ["BENCH_GROUP"]
SOURCE = os.environ["BENCH_SOURCE"]
SINK = os.environ["BENCH_SINK"]
JOB = os.environ["BENCH_JOB"]
OPTION = os.environ["BENCH_OPTION"]
SERVICE = os.environ["BENCH_SERVICE"]
PARTITIONS = int(os.environ["BENCH_PARTITIONS"])
CONCURRENCY = int(os.environ["BENCH_CONCURRENCY"])
BATCH = int(os.environ["BENCH_BATCH"])  # 0 for one record at a time
WAITS = [float(seconds) for seconds in os.environ["BENCH_WAITS"].split(",")]
LIVE = os.environ["BENCH_TRIAL"] == "live"

GC_THRESHOLD = 200_000 + 25 * CONCURRENCY  # What `asyncstreams run` sets.
RETRY_DELAY = 1
WINDOW_SECONDS = 365 * 86400
SESSION_MS = 6000
HEARTBEAT_MS = 1000
FETCH_BYTES = max(1 << 20, 120 * BATCH // PARTITIONS)  # Per partition: enough for one fetch to fill a batch.


class Job(msgspec.Struct):
    id: int
    n: int  # its place among the records of its key, from 0
    draw: int  # an index into WAITS
    pad: str


class Done(msgspec.Struct):
    n: int


decode = msgspec.json.Decoder(Job).decode
encode = msgspec.json.Encoder().encode


def blocking(job: Job) -> Done:
    if seconds := WAITS[job.draw]:
        time.sleep(seconds)
    return Done(job.n)


async def wait(job: Job) -> Done:
    if seconds := WAITS[job.draw]:
        await asyncio.sleep(seconds)
    return Done(job.n)


_failed_once = set()


async def flaky(job: Job) -> Done:
    await asyncio.sleep(WAITS[job.draw])
    if job.draw == 0 and job.id not in _failed_once:
        _failed_once.add(job.id)
        raise ConnectionError("the first attempt fails")
    return Done(job.n)


async def flaky_retried(job: Job) -> Done:
    try:
        return await flaky(job)
    except ConnectionError:
        await asyncio.sleep(RETRY_DELAY)
        return await flaky(job)


@functools.cache
def session():
    import aiohttp  # Only the jobs that call the service pay for it in memory.

    return aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), raise_for_status=True)


async def call(job: Job) -> Done:
    async with session().get(SERVICE) as reply:
        await reply.read()
    return Done(job.n)


work = {"flaky": flaky_retried, "http": call}.get(JOB, wait)


def kept_value(job: Job) -> str:
    return f"{job.id:0100d}"


def mark_batch():
    """Notes when a batch starts, so that the benchmark can time whole batches."""
    with open("batches", "a") as marks:
        print(time.time(), file=marks)


async def run_batch(records, emit):
    """Runs (key, raw value) pairs, each key in order and CONCURRENCY keys at once. `emit` may return an awaitable."""
    mark_batch()
    lanes = defaultdict(list)
    for key, raw in records:
        lanes[key].append(raw)
    waiting = iter(lanes.items())

    async def run_lanes():
        for key, lane in waiting:
            for raw in lane:
                sending = emit(key, encode(await work(decode(raw))))
                if sending is not None:
                    await sending

    await asyncio.gather(*(run_lanes() for _ in range(min(CONCURRENCY, len(lanes)))))


async def run_and_deliver(records, send):
    """`run_batch` for clients whose `send(key, value)` is awaited once to queue and again for the acknowledgement."""
    deliveries = []

    async def emit(key, value):
        deliveries.append(await send(key, value))

    await run_batch(records, emit)
    for delivery in deliveries:
        await delivery
