"""The app under fire: async steps and state on both sides of a repartition, and windows behind it, exactly once."""

import asyncio
import os
import random
import time
from collections import Counter
from contextlib import nullcontext

from msgspec import Struct

from asyncstreams import Context, Record, Resource, Store, Topology, Tumbling, Windowed
from tests.chaos.calls import DEAD, JOURNAL, add_streams, note
from tests.support.checkers import fold
from tests.support.processes import noted

SLICE, EPOCH = "TEST_SLICE", "TEST_EPOCH"
KEYS = 5000
TEAMS = 1250
GROUP, SOURCE, REPARTITION = "chaos", "in", "chaos.by-team.repartition"
SINKS = ("by-key", "by-team")
WINDOWS, LATE = "windows", "late"
PAID = 50  # One record in so many makes a checkpoint.
SAMPLE = 5  # One record in so many is counted in a window.


class Result(Struct, array_like=True):
    id: int
    checksum: int
    count: int  # Of the records that its key, or its team, has had.


checksums = Store("checksums", Result)
team_checksums = Store("team-checksums", dict[int, int])
team_counts = Store("team-counts", int)


def key_of(id: int) -> int:
    """Uneven, so that some lanes grow long."""
    return int(KEYS * (fold(0, id) / 2**32) ** 1.5)


async def call_out(id: int, step: str) -> None:
    with noted(os.environ[JOURNAL], id, step) if key_of(id) % 100 == 1 else nullcontext():
        await asyncio.sleep(random.uniform(0.3, 1.5) if random.random() < 0.001 else random.uniform(0, 0.01))


async def charge(id: int) -> int:
    with noted(f"{os.environ[JOURNAL]}-charges", id, "charge"):
        return random.getrandbits(62)


async def pay_once(id: int, ctx: Context[Result]) -> None:
    result = await ctx.checkpoint("charge", charge, id)
    note("receipts", id, "charge", result, time.time())


async def sum_by_key(record: Record[str, int], ctx: Context[Result]) -> None:
    last = ctx.state(checksums).get(Result(0, 0, 0))
    if record.value % PAID == 0:
        await pay_once(record.value, ctx)
    await call_out(record.value, "by-key")
    result = Result(record.value, fold(last.checksum, record.value), last.count + 1)
    ctx.state(checksums).set(result)
    ctx.emit(result)


def team_of(result: Result) -> str:
    return str(key_of(result.id) % TEAMS)


async def look_up(result: Result) -> int:
    await call_out(result.id, "by-team")
    return result.id


def sum_by_team(record: Record[str, int], ctx: Context[Result]) -> None:
    """The keys of a team interleave freely, so each has a checksum of its own."""
    sums, key, count = ctx.state(team_checksums).get({}), key_of(record.value), ctx.state(team_counts).get(0) + 1
    sums[key] = fold(sums.get(key, 0), record.value)
    ctx.state(team_checksums).set(sums)
    ctx.state(team_counts).set(count)
    ctx.emit(Result(record.value, sums[key], count))


def windows_of(records: int, size: int) -> Counter[tuple[int, int]]:
    """The results once so many records are in: the least id and the count of each team's closed windows."""
    windows = {}
    for id in range(0, max(0, (records - 1) // size - 1) * size, SAMPLE):
        first, count = windows.get(place := (key_of(id) % TEAMS, id // size), (id, 0))
        windows[place] = (first, count + 1)
    return Counter(windows.values())


def tally(total: list[int], id: int) -> list[int]:
    return [min(total[0], id), total[1] + 1] if total else [id, 1]


def total_of(window: Windowed[list[int]]) -> list[int]:
    return window.value


def build(*resources: Resource) -> Topology:
    # A record's time is its id. Slices are fed one after another, so a grace of one slice lets none be late.
    size = int(os.environ.get(SLICE, 1))
    start = int(os.environ.get(EPOCH, 0)) // size * size
    topology = Topology(GROUP, resources, guarantee="exactly_once", dead_letter=DEAD, on_error="stop")
    source = topology.source(SOURCE, value=int, timestamp=lambda id: start + id)
    summed = source.process(sum_by_key, stores=[checksums], checkpoint=True, name="sum_by_key")
    summed.sink("by-key")
    teams = summed.key_by(team_of, name="by-team").map(look_up)
    teams.process(sum_by_team, stores=[team_checksums, team_counts]).sink("by-team")
    windows = teams.filter(lambda id: id % SAMPLE == 0).window(Tumbling(size / 1000, grace=size / 1000))
    windows.aggregate(list, tally, name="tallies", value=list[int]).final().map(total_of).sink(WINDOWS)
    windows.late().sink(LATE)
    add_streams(topology)
    return topology


topology = build()
