"""Several workers on one in-memory cluster and one virtual clock, which is more than a `Harness` holds."""

import asyncio
from random import Random

from asyncstreams._app import Launch
from asyncstreams._broker.memory import MemoryBroker, MemoryCluster
from asyncstreams._broker.protocol import Partition
from asyncstreams._environment import Environment
from asyncstreams._testing.repeatable import counting_stopwatch, inline
from asyncstreams._testing.virtual_time import VirtualClock


class Workers:
    def __init__(self, directory, partitions):
        self._directory, self._loop = directory, asyncio.get_running_loop()
        self._cluster, self._launches = MemoryCluster(), []
        self._cluster.create_topic("in", partitions)
        self.clock = VirtualClock(self._loop)

    async def __aenter__(self):
        self.clock.install()
        return self

    async def __aexit__(self, *exception):
        try:
            while self._launches:
                await self.stop(0)
        finally:
            self.clock.uninstall()

    async def start(self, topology):
        plan, settings = topology._compile({"state_dir": self._directory, "shutdown_timeout": 1}, {})
        broker = MemoryBroker(self._cluster, settings)
        environment = Environment(lambda _: broker, self._wall, counting_stopwatch(), Random(0), inline, linger=0)
        self._launches.append(launch := Launch(plan, settings, environment))
        await self._let_time_pass_for(launch.started())

    async def stop(self, number):
        await self._let_time_pass_for(self._launches.pop(number).stop())

    def send(self, value, key, partition):
        self._cluster.append(Partition("in", partition), key.encode(), b"%d" % value, self._wall(), ())

    def _wall(self):
        return round(self._loop.time() * 1000)

    async def _let_time_pass_for(self, work):
        task = asyncio.ensure_future(work)
        while not task.done():
            await self.clock.advance(0.1)
        task.result()
