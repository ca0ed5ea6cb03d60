"""The app under fire: async steps and state on both sides of a repartition, exactly once."""

import asyncio
import os
import random
from contextlib import nullcontext

from msgspec import Struct

from asyncstreams import Context, Record, Store, Topology
from tests.support.checkers import fold
from tests.support.processes import noted

JOURNAL = "TEST_JOURNAL"
KEYS = 5000
TEAMS = 1250
GROUP, SOURCE, REPARTITION = "chaos", "in", "chaos.by-team.repartition"
SINKS = ("by-key", "by-team")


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


async def sum_by_key(record: Record[str, int], ctx: Context[Result]) -> None:
    last = ctx.state(checksums).get(Result(0, 0, 0))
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


topology = Topology(GROUP, guarantee="exactly_once")
summed = topology.source(SOURCE, value=int).process(sum_by_key, stores=[checksums])
summed.sink("by-key")
teams = summed.key_by(team_of, name="by-team").map(look_up)
teams.process(sum_by_team, stores=[team_checksums, team_counts]).sink("by-team")
