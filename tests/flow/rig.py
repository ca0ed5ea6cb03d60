"""What the tests in this folder share. Every input is an int, sent under its own key unless a test says otherwise."""

import asyncio
from collections import Counter

from asyncstreams import Topology


def now():
    return asyncio.get_running_loop().time()


def one_step(handler, *, kind="map", settings=None, source=None, **options):
    """in -> handler -> out, with dead letters unless `settings` say otherwise."""
    topology = Topology("flow", **{"dead_letter": "dead", **(settings or {})})
    getattr(topology.source("in", value=int, **(source or {})), kind)(handler, **options).sink("out")
    return topology


async def send_all(harness, values, key=str, topic="in"):
    """Sends them at one instant."""
    for value in values:
        await harness.send(topic, value, key=key(value), wait=False)
    await harness.advance()


def outputs(harness, topic="out"):
    return [record.value for record in harness.read(topic)]


def dead(harness):
    return [int(letter.record.value) for letter in harness.dead_letters]


class Spy:
    """An async handler that notes its calls, takes `seconds`, and raises whatever `fault(value, call)` returns."""

    def __init__(self, fault=lambda value, call: None, seconds=0):
        self.fault, self.seconds = fault, seconds
        self.calls, self.counts = [], Counter()
        self.running = self.peak = 0
        self._first = None

    async def __call__(self, value):
        self._first = now() if self._first is None else self._first
        self.calls.append((round(now() - self._first, 3), value))
        self.counts[repr(value)] += 1
        call = self.counts[repr(value)]
        self.running += 1
        self.peak = max(self.peak, self.running)
        try:
            await asyncio.sleep(self.seconds(value) if callable(self.seconds) else self.seconds)
        finally:
            self.running -= 1
        if error := self.fault(value, call):
            raise error
        return value

    @property
    def times(self):
        """Seconds from the first call to each."""
        return [time for time, _ in self.calls]

    @property
    def values(self):
        return [value for _, value in self.calls]


def always(error):
    return lambda value, call: error


def only(bad, error):
    return lambda value, call: error if value in bad else None


def first(calls, error):
    return lambda value, call: error if call <= calls else None
