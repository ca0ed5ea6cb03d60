"""A service that charges for each call, and a look at what is stored."""

import asyncio
from collections import Counter
from itertools import count

from asyncstreams import Topology
from asyncstreams._broker.protocol import Partition
from tests.support.checkers import Call, History
from tests.support.receipts import DurableOnce, Receipt


class Paid:
    """Each call returns a number of its own."""

    def __init__(self, seconds=0):
        self.calls, self.receipts = [], []
        self._seconds = seconds
        self._numbers = count(1)
        self._ticks = count()  # The virtual clock stands still between events that have an order.

    async def call(self, id, step="") -> int:
        self.calls.append(Call(id, next(self._ticks), None, step=step))
        await asyncio.sleep(self._seconds)
        return next(self._numbers)

    def got(self, id, result, step=""):
        self.receipts.append(Receipt(id, step, result, next(self._ticks)))
        return result

    async def through(self, ctx, id, step=""):
        return self.got(id, await ctx.checkpoint(step, self.call, id, step), step)

    @property
    def counts(self):
        return Counter(call.step for call in self.calls)

    def check(self):
        History(calls=self.calls).check(DurableOnce(self.receipts))


def handling(handler, *, settings=None, source=None, **options):
    """in -> handler -> out, with dead letters."""
    topology = Topology("app", **{"dead_letter": "dead", **(settings or {})})
    stream = topology.source("in", value=int, **(source or {}))
    stream.process(handler, **{"checkpoint": True, "name": "handle", **options}).sink("out")
    return topology


def stored(cluster, topic="app.in.checkpoints"):
    """How many rows a restore would find."""
    partitions = [Partition(topic, number) for number in range(cluster.topics()[topic])]
    rows = {record.key: record.value for partition in partitions for record in cluster.records(partition)}
    return sum(value is not None for value in rows.values())
