"""The topologies that the tests here run. Each passes the ids in "in" to "out" through `call`."""

from asyncstreams import Store, Topology
from tests.runtime.fleet import now
from tests.support.checkers import Call, fold

SUMS = Store("sums", int)


def passing(call, **settings):
    topology = Topology("app", **settings)
    topology.source("in", value=int).map(call, name="call").sink("out")
    return topology


def summing(call, overflow="wait", retry=None, **settings):
    """Writes each id with its key's running checksum."""

    def add(record, ctx):
        ctx.state(SUMS).set(total := fold(ctx.state(SUMS).get(0), record.value))
        ctx.emit([record.value, total])

    topology = Topology("app", **settings)
    source = topology.source("in", value=int, overflow=overflow)
    source.map(call, name="call", retry=retry).process(add, stores=[SUMS]).sink("out")
    return topology


async def instant(id):
    return id


def noting(calls, work):
    """A handler that awaits `work(id)`, and notes the call however it ends."""

    async def call(id):
        started = now()
        try:
            await work(id)
        finally:
            calls.append(Call(id, started, now()))
        return id

    return call
