"""One worker process, with a network and a disk that can let it down, and the machine that keeps starting it."""

import asyncio
import contextvars
import shutil
from collections import deque
from contextlib import suppress
from dataclasses import replace
from itertools import count
from random import Random

from asyncstreams._api.errors import BrokerError
from asyncstreams._app import Launch
from asyncstreams._broker.memory import MemoryBroker
from asyncstreams._broker.protocol import Partition, Unavailable
from asyncstreams._environment import Environment
from tests.simulation.scenario import DISK_FAULTS, REQUEST_FAULTS, SOURCE
from tests.simulation.service import PROCESS

_DELICATE = {"sync", "commit", "init_producer", "send", "send_offsets", "commit_transaction", "read", "committed"}


class Network:
    def __init__(self, world, process):
        self.down_until = 0.0
        self._world = world
        self._process = process
        self._faults = [fault for fault in REQUEST_FAULTS if fault in world.scenario.faults]

    async def carry(self, request):
        world, random = self._world, self._world.random
        latency, fault = world.scenario.network_latency * random.random(), self._fault(request.operation)
        world.trace(self._process.name, request.operation, request.partition, fault)
        if request.operation in _DELICATE:
            self._process.tempt()
        elif not fault and random.random() < 0.8:  # Most of the others cost no turns of the loop.
            return request.apply()
        try:
            await asyncio.sleep(latency + (3 * random.random() if fault in ("slow", "outage") else 0))
        except asyncio.CancelledError:
            if "late" in self._faults:  # Its sender has given up, but it is on its way.
                world.loop.call_later(latency, _land, request)
            raise
        if fault == "late":
            world.loop.call_later(random.choice((0.05, 0.5, 4)) * random.random(), _land, request)
        if fault in ("late", "lost request", "outage"):
            raise Unavailable(f"{request.operation} timed out")
        answer = request.apply()
        if random.random() < 0.3:
            await asyncio.sleep(latency)
        if fault == "lost answer":
            raise Unavailable(f"{request.operation} got no answer")
        return answer

    def _fault(self, operation):
        world = self._world
        if not world.stormy:
            return None
        if world.loop.time() < self.down_until:
            return "outage"
        if self._faults and world.random.random() < (0.04 if operation in _DELICATE else 0.01):
            return world.count(world.random.choice(self._faults))
        return None


def _land(request):
    with suppress(BrokerError):
        request.apply()


class DiskThread:
    """Works in order, like the real one. A result reaches the loop some time after the work was done."""

    def __init__(self, world, process):
        self._world = world
        self._process = process
        self._queue = deque()

    def __call__(self, function, /, *arguments):
        self._queue.append((future := self._world.loop.create_future(), function, arguments))
        if len(self._queue) == 1:
            self._later(self._work)
        return future

    def _later(self, function, *arguments):
        world = self._world
        if latency := world.scenario.disk_latency:
            world.loop.call_later(latency * world.random.random() ** 3, function, *arguments)
        else:
            world.loop.call_soon(function, *arguments)

    def _work(self):
        future, function, arguments = self._queue[0]
        name, result, error = self._world.count(f"disk {function.__name__}"), None, None
        self._process.tempt()
        if not future.cancelled() and not (self._process.dead and name == "disk write"):
            try:
                result = function(*arguments)
            except Exception as raised:
                error = raised
        self._later(self._answer, result, error)

    def _answer(self, result, error):
        future, *_ = self._queue.popleft()
        if not future.done():
            future.set_exception(error) if error else future.set_result(result)
        if self._queue:
            self._later(self._work)


def _exit():
    pass


class Process:
    def __init__(self, world, name, directory):
        self.name = name
        self.dead = False
        self._world = world
        random, settings = world.random, replace(world.settings, state_dir=str(directory))
        self.network = Network(world, self)
        self.disk = DiskThread(world, self)
        self.broker = MemoryBroker(world.cluster, settings, self.network, batch_records=random.choice((3, 500)))
        stopwatch = count(0, random.choice((1e-5, 1e-5, 3e-3))).__next__
        environment = Environment(lambda _: self.broker, world.wall, stopwatch, Random(random.random()), self.disk)
        context = contextvars.copy_context()
        context.run(PROCESS.set, self)
        self.launch = context.run(Launch, world.plan, settings, environment, observed=False)
        self.worker = self.launch.worker
        if world.scenario.metadata_limit < 100:  # Less than a broker may be set to.
            self.worker.membership.metadata_limit.characters = world.scenario.metadata_limit
        world.workers.append(self.worker)
        self._count_warm_takeovers(self.worker.membership.followers)

    def _count_warm_takeovers(self, followers):
        def promote(task, promote=followers.promote):
            follower = promote(task)
            if follower and follower.warm:
                self._world.count("warm takeover")
            return follower

        followers.promote = promote

    def tempt(self):
        """Marks a moment at which a fault would hurt."""
        self._world.tempt(self)

    def crash(self):
        if not self.dead:
            self.dead = True
            self.broker.disconnect(
                expire=self._world.random.random() < 0.5, flush="late" in self._world.scenario.faults
            )
            self.launch.abort()

    def stop(self):
        self.worker.stop()

    def freeze(self):
        """Its handlers go on, which is worse than what a stopped process does."""
        self.broker.freeze()
        self._world.loop.call_later(self._span(), self.broker.thaw)

    def outage(self):
        self.network.down_until = self._world.loop.time() + self._span()

    def silence(self):
        self.broker.silence()

    def throttle(self):
        self.broker.throttle(self._world.random.choice((30, 1000)))
        self._world.loop.call_later(self._span(), self.broker.throttle, None)

    def strand(self):
        """Only the source's stale leader is ever believed, and only if commits have room for their topic's mark.

        Nor is it before a join or a `key_by`. As far as anyone can tell, the records that it hides arrive late.
        """
        world = self._world
        topics = sorted(world.cluster.topics().items())
        topic, count = world.random.choice([(SOURCE, world.scenario.partitions), world.random.choice(topics)])
        believed = topic == SOURCE and world.scenario.metadata_limit > 100 and world.random.random() < 0.7
        believed = believed and not world.scenario.beside and len(world.scenario.stages) <= 1
        partitions = [Partition(topic, number) for number in range(count)]
        self.broker.strand(partitions, believed=believed, behind=world.random.choice((0, 5, 50)))
        world.loop.call_later(self._span(), self.broker.reunite)

    def _span(self):
        return (
            self._world.random.choice((0.5, 2, 2, 12))
            * self._world.settings.session_timeout
            * self._world.random.random()
        )


class Machine:
    def __init__(self, world, name, directory):
        self.process = None
        self._world = world
        self._name = name
        self._directory = directory
        self._backup = directory.with_suffix(".backup")

    async def run(self):
        world = self._world
        for life in count():
            await asyncio.sleep(world.random.choice((0, 0.1, 2)) * world.random.random())
            if world.closing:
                return
            self.process = process = Process(world, f"{self._name}.{life}", self._directory)
            await asyncio.wait([process.launch.task])
            await process.disk(_exit)  # Its files close with it.
            self.process = None
            world.ended(process)
            self._mistreat_disk()

    def _mistreat_disk(self):
        world, directory = self._world, self._directory
        fault = world.random.choice(DISK_FAULTS)
        if not (world.stormy and fault in world.scenario.faults and directory.exists()):
            return
        world.trace(self._name, world.count(fault))
        if fault == "lost disk":
            shutil.rmtree(directory)
        elif fault == "damaged disk":
            for path in sorted(directory.rglob("*.sqlite"))[::2]:
                path.write_bytes(b"damage" * 1000)
        elif self._backup.exists():
            shutil.rmtree(directory)
            self._backup.rename(directory)
        else:
            shutil.copytree(directory, self._backup)
