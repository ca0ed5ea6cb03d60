"""What one worker holds: memory, disk, descriptors and connections. `docs/sizing.md` gives the results.

`python -m benchmarks.sizing HOST:PORT [CASE...]` fills a topic for each case, and watches a worker until it has
nothing more to do. Nothing is timed, so a busy machine will do.
"""

import asyncio
import logging
import os
import random
import socket
import subprocess
import sys
import uuid
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory

import httpx
import psutil
from aiokafka import AIOKafkaProducer
from aiokafka.admin import AIOKafkaAdminClient, NewTopic

from asyncstreams import Context, Record, Store, Topology

LOOK_EVERY = 0.25
STILL_LOOKS = 12  # The status is made anew each second, so this many equal ones mean that the worker is at rest.
MEGABYTE = 1_000_000


@dataclass(frozen=True)
class Case:
    app: str
    partitions: int = 4
    records: int = 100_000
    keys: int = 100_000
    value_bytes: int = 100
    settings: dict[str, object] = field(default_factory=dict)


EXACTLY_ONCE = {"guarantee": "exactly_once"}
CASES = {
    "stateless-1": Case("copying", partitions=1, records=2000),
    "stateless-100": Case("copying", partitions=100, records=2000),
    "exactly-once-100": Case("copying", partitions=100, records=2000, settings=EXACTLY_ONCE),
    "stateful-1": Case("storing", partitions=1, records=2000),
    "stateful-10": Case("storing", partitions=10, records=2000),
    "stateful-100": Case("storing", partitions=100, records=2000),
    "calls-1k": Case("hanging", partitions=1),
    "calls-10k": Case("hanging", partitions=1, settings={"concurrency": 10_000}),
    "full-buffer": Case("hanging", keys=100),
    "longer-backlog": Case("hanging", keys=100, records=300_000),
    "large-values": Case("hanging", records=2000, value_bytes=100_000),
    "keys-100k": Case("storing"),
    "keys-300k": Case("storing", records=300_000, keys=300_000),
    **{f"values-{size}": Case("storing", 1, records=20_000, value_bytes=size) for size in (900, 1000, 4000, 10_000)},
}

latest = Store("latest", bytes)


async def hang(value: bytes) -> None:
    await asyncio.Event().wait()


def keep(record: Record[str, bytes], ctx: Context[None]) -> None:
    ctx.state(latest).set(record.value)


def _start():
    topology = Topology(os.environ["SIZING_TOPIC"])
    return topology, topology.source(os.environ["SIZING_TOPIC"], value=bytes)


def copying() -> Topology:
    topology, source = _start()
    source.sink(f"{os.environ['SIZING_TOPIC']}.out")
    return topology


def hanging() -> Topology:
    topology, source = _start()
    source.for_each(hang)
    return topology


def storing() -> Topology:
    topology, source = _start()
    source.process(keep, stores=[latest])
    return topology


async def fill(brokers: str, topic: str, case: Case) -> None:
    """Keys have 12 bytes, and values are random so that nothing compresses."""
    chance = random.Random(0)
    async with AIOKafkaProducer(bootstrap_servers=brokers, linger_ms=50, max_batch_size=500_000) as producer:
        for number in range(case.records):
            key = number % case.keys
            await producer.send(topic, chance.randbytes(case.value_bytes), b"%012d" % key, key % case.partitions)


def holdings(worker: psutil.Process, state: Path, http_port: int) -> dict[str, int]:
    sockets = [each for each in worker.net_connections() if each.raddr and each.laddr.port != http_port]
    return {
        "memory MB": round(worker.memory_info().rss / MEGABYTE),
        "disk kB": sum(path.stat().st_size for path in state.rglob("*.sqlite*")) // 1000,
        "descriptors": worker.num_fds(),
        "connections": len(sockets),
    }


async def watch(worker: psutil.Process, state: Path, port: int, case: Case) -> dict[str, object]:
    """The peak of each holding, and the calls and records of the worker once it is at rest."""
    peaks, seen = {}, []
    async with httpx.AsyncClient(timeout=30, trust_env=False) as client:
        while len(seen) < STILL_LOOKS or len(set(seen[-STILL_LOOKS:])) > 1:
            await asyncio.sleep(LOOK_EVERY)
            if worker.poll() is not None:
                sys.exit("The worker has exited.")
            try:
                status = (await client.get(f"http://127.0.0.1:{port}/status")).json()
                now = holdings(worker, state, port)
            except (httpx.ConnectError, FileNotFoundError):  # It is starting, or SQLite has removed a journal.
                continue
            peaks = {name: max(held, peaks.get(name, 0)) for name, held in now.items()}
            committed = status["finished"] == case.records and status["lag"] == 0
            if committed or status["running"]:
                seen.append((status["running"], status["buffered"]))
    return peaks | {name: status[name] for name in ("running", "buffered", "build")}


async def measure(brokers: str, topic: str, case: Case) -> dict[str, object]:
    await fill(brokers, topic, case)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with TemporaryDirectory() as state:
        settings = case.settings | {"brokers": brokers, "http": port, "state_dir": state}
        variables = {f"ASYNCSTREAMS_{name.upper()}": str(value) for name, value in settings.items()}
        command = [sys.executable, "-m", "asyncstreams", "run", f"benchmarks.sizing:{case.app}", "--log-level", "error"]
        worker = psutil.Popen(command, env=os.environ | variables | {"SIZING_TOPIC": topic}, stdin=subprocess.DEVNULL)
        try:
            return await watch(worker, Path(state), port, case)
        finally:
            if worker.poll() is None:
                worker.kill()
            worker.wait()


async def main(brokers: str, *names: str) -> None:
    admin = AIOKafkaAdminClient(bootstrap_servers=brokers)
    await admin.start()
    try:
        for name in names or CASES:
            topic = f"sizing-{uuid.uuid4().hex[:8]}"
            await admin.create_topics([NewTopic(topic, CASES[name].partitions, 1)])
            try:
                print(name, await measure(brokers, topic, CASES[name]), flush=True)
            finally:
                await admin.delete_topics([each for each in await admin.list_topics() if each.startswith(topic)])
    finally:
        await admin.close()


if __name__ == "__main__":
    if len(sys.argv) < 2 or not CASES.keys() >= set(sys.argv[2:]):
        sys.exit(f"Usage: python -m benchmarks.sizing HOST:PORT [CASE...]\nThe cases: {', '.join(CASES)}")
    logging.getLogger("aiokafka").setLevel(logging.CRITICAL)  # It reports each retry on a topic that is new.
    asyncio.run(main(*sys.argv[1:]))
