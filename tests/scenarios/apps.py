"""The apps that scenarios run, in this process or through `asyncstreams run tests.scenarios.apps:NAME`.

Each value is its record's id. A handler does what its key says: `stuck...` waits until the scene is released, `hog`
blocks the event loop once, and any other takes a moment.
"""

import asyncio
import ctypes
import os
import random
import resource
import signal
import time
from pathlib import Path

from aiokafka import AIOKafkaProducer

from asyncstreams import Clients, Context, Record, Store, Topology
from tests.support.checkers import fold
from tests.support.processes import noted

tallies = Store("tallies", tuple[int, int])


class Scene:
    """The names and files that a test shares with its workers."""

    def __init__(self, group, directory):
        self.group, self.directory = group, Path(directory)
        self.source, self.sink, self.dead = (f"{group}-{name}" for name in ("in", "out", "dead"))
        self.changelog = f"{group}.tallies.changelog"
        self.journal = self.directory / "journal"
        self.environ = {"TEST_GROUP": group, "TEST_DIRECTORY": directory}

    @classmethod
    def inherited(cls):
        return cls(os.environ["TEST_GROUP"], os.environ["TEST_DIRECTORY"])

    def release(self):
        (self.directory / "released").touch()

    async def work(self, record):
        with noted(self.journal, record.value):
            while record.key.startswith("stuck") and not (self.directory / "released").exists():
                await asyncio.sleep(0.2)
            if record.key == "hog" and not (self.directory / "hogged").exists():
                (self.directory / "hogged").touch()
                time.sleep(4)
            await asyncio.sleep(random.uniform(0, 0.004))


def relay(scene=None, **settings):
    """Stateless. It writes `[id]`."""
    scene = scene or Scene.inherited()

    async def handle(record: Record[str, int]) -> list[int]:
        await scene.work(record)
        return [record.value]

    topology = Topology(scene.group, **settings)
    topology.source(scene.source, value=int).records().map(handle).sink(scene.sink)
    return topology


def tally(scene=None, overflow="wait", **settings):
    """Stateful. It writes `[id, checksum, count]`."""
    scene = scene or Scene.inherited()

    async def handle(record: Record[str, int], ctx: Context[list[int]]) -> None:
        checksum, count = ctx.state(tallies).get((0, 0))
        await scene.work(record)
        ctx.state(tallies).set(state := (fold(checksum, record.value), count + 1))
        ctx.emit([record.value, *state])

    topology = Topology(scene.group, **settings)
    topology.source(scene.source, value=int, overflow=overflow).process(handle, stores=[tallies]).sink(scene.sink)
    return topology


def freezing_clients():
    """Stops its own process inside its first transaction with outputs, just before the call in TEST_FREEZE_AT."""
    name, frozen = os.environ["TEST_FREEZE_AT"], []

    class Watched(AIOKafkaProducer):
        has_sent = False

        async def send_batch(self, *arguments, **options):
            self.has_sent = True
            return await super().send_batch(*arguments, **options)

    class Producer(Watched):
        pass

    async def freeze_first(self, *arguments, **options):
        if self.has_sent and not frozen:
            frozen.append(True)
            os.kill(os.getpid(), signal.SIGSTOP)
        return await getattr(Watched, name)(self, *arguments, **options)

    class Freezing(Clients):
        def producer(self, **config):
            return Producer(**config)

    setattr(Producer, name, freeze_first)
    return Freezing()


def relay_that_freezes():
    return relay(clients=freezing_clients())


def tally_that_freezes():
    return tally(clients=freezing_clients())


def tally_without_privileges():
    """Root may write anywhere, so it gives up its capabilities."""
    if os.geteuid() == 0 and ctypes.CDLL(None).capset((ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)()):
        raise OSError("capset failed")
    return tally()


def tally_with_few_descriptors():
    resource.setrlimit(resource.RLIMIT_NOFILE, (48, int(os.environ["TEST_HARD_LIMIT"])))
    return tally()


def tally_on_a_full_disk():
    """No file can grow past 64 KB. The journal is written where that does not count."""
    resource.setrlimit(resource.RLIMIT_FSIZE, (64 << 10, 64 << 10))
    scene = Scene.inherited()
    scene.journal = os.devnull
    return tally(scene)
