"""Each record is a first entry and a count. It sets that many entries of its key's map, and gives the map's size."""

import os

from asyncstreams import Context, MapStore, Record, Topology

entries = MapStore("entries", int, int)


def write(record: Record[str, tuple[int, int]], ctx: Context[int]) -> None:
    first, count = record.value
    held = ctx.state(entries)
    for entry in range(first, first + count):
        held.set(entry, record.offset)
    if not count:
        ctx.emit(len(held))


topology = Topology("maps")
source = topology.source(os.environ["BENCH_SOURCE"], value=tuple[int, int])
source.process(write, stores=[entries]).sink(os.environ["BENCH_SINK"])
