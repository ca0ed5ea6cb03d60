"""Workers on the in-memory broker, for what a `Harness` cannot do: run several, use real time, lose the broker."""

import asyncio
import json
from contextlib import asynccontextmanager, suppress

import httpx

from asyncstreams import Retry, Topology
from asyncstreams._app import Launch
from asyncstreams._broker.memory import MemoryBroker, MemoryCluster
from asyncstreams._broker.protocol import Partition, Unavailable
from asyncstreams._environment import Environment, wall
from asyncstreams._formats.partitioner import murmur2
from asyncstreams._testing.repeatable import inline


class Rig:
    """It is the workers' network too. `faults` maps an operation or "*" to "lost", or to the seconds that it takes."""

    def __init__(self, directory):
        self.cluster = MemoryCluster()
        self.faults = {}
        self.wall = wall
        self._directory = directory
        self._launches = []

    async def carry(self, request):
        if (fault := self.faults.get(request.operation, self.faults.get("*"))) == "lost":
            raise Unavailable(f"{request.operation} timed out")
        await asyncio.sleep(fault or 0)
        return request.apply()

    def send(self, topic, pairs):
        count = self.cluster.topics()[topic]
        for key, value in pairs:
            partition = Partition(topic, murmur2(key.encode()) % count)
            self.cluster.append(partition, key.encode(), json.dumps(value).encode(), wall(), ())

    def launch(self, topology, network=None, **settings):
        directory = self._directory / str(len(self._launches))
        plan, settings = topology._compile({"state_dir": directory} | settings, {})
        environment = Environment(
            lambda _: MemoryBroker(self.cluster, settings, network or self), wall=self.wall, offload=inline
        )
        self._launches.append(launch := Launch(plan, settings, environment))
        return launch

    async def close(self):
        for launch in self._launches:
            launch.abort()
            with suppress(asyncio.CancelledError):
                await launch.task


def keyed(count, keys=None):
    return [(f"k{number % (keys or count)}", number) for number in range(count)]


async def until(condition, timeout=30, pace=0.02):
    """The first true result of a function, plain or async."""
    async with asyncio.timeout(timeout):
        while True:
            found = condition()
            if found := await found if asyncio.iscoroutine(found) else found:
                return found
            await asyncio.sleep(pace)


async def verdict_of(app, kind, timeout=30):
    with suppress(TimeoutError):
        return await until(lambda: (verdict := app.status().verdict).kind == kind and verdict, timeout)
    raise AssertionError(f"The verdict is not {kind}, but {app.status().verdict!r}")


@asynccontextmanager
async def client(url):
    async with httpx.AsyncClient(base_url=url, trust_env=False, verify=False, timeout=20) as session:
        yield session


async def pay(value):
    if value == 0:
        raise ConnectionError("the bank is down")
    return value


def shop(**options):
    topology = Topology("shop", commit_interval=0.05, **options)
    topology.source("in", value=int).map(pay, retry=Retry(None, delay=60)).sink("out")
    return topology


async def at_work(rig, workers=1):
    """Of 100 records, the first fails and the rest finish."""
    rig.cluster.create_topic("in", workers)
    launches = [rig.launch(shop(), http=0) for _ in range(workers)]
    await until(lambda: all(each.app.status().ready and each.app.status().workers == workers for each in launches))
    rig.send("in", keyed(100))
    await until(lambda: sum(each.app.status().finished for each in launches) == 99)
    return launches
