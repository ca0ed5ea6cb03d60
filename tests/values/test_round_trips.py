"""Generated values and keys go through every door. They come back equal, or the record that wrote them fails.

VALUE_SEEDS=20 runs more seeds than the one of CI.
"""

import os
from functools import partial
from itertools import product
from random import Random
from typing import Annotated

import pytest

from asyncstreams import Hopping, Session, Sliding, Store, Topology
from asyncstreams._codecs import codec_for
from asyncstreams.serdes import MsgPack
from asyncstreams.testing import Harness
from tests.values import handlers
from tests.values.driving import warnings
from tests.values.generating import Kind, described, kinds, misfit

SEEDS = range(int(os.environ.get("VALUE_SEEDS", 1)))
SAMPLES = 4


def keep_first(kept, _):
    return kept


class Doors:
    """Each door is given a stream in which every key has one value twice, and calls `back` with what it reads again."""

    def __init__(self, kind, back):
        self.kind, self.back = kind, back

    def store(self, stream, name):
        store = Store(name, self.kind)
        stream.process(partial(handlers.keep, store), stores=[store]).for_each(self.back)

    def total(self, stream, name):
        stream.reduce(self.note, name=name)

    def table(self, stream, name):
        stream.join(stream.reduce(keep_first, name=name)).for_each(lambda pair: self.back(pair[1]))

    def hopping(self, stream, name):
        stream.window(Hopping(60, 30)).reduce(self.note, name=name)

    def sliding(self, stream, name):
        stream.window(Sliding(60)).reduce(self.note, name=name)

    def session(self, stream, name):
        stream.window(Session(60)).reduce(self.note, name=name)

    def join(self, stream, name):
        stream.join(stream, within=60, name=name).for_each(lambda pair: self.back(pair[0]))

    def key_by(self, stream, name):
        stream.key_by(lambda _: "one", key=str, name=name).for_each(self.back)

    def note(self, kept, _):
        self.back(kept)
        return kept


def by_case(topology, count):
    """A stream for each case. A record is the number of its case and that of a sample."""
    picks = [lambda pair, case=case: pair[0] == case for case in range(count)]
    return topology.source("in", value=tuple[int, int]).branch(*picks)


def sampled(stream, kind, samples):
    def sample(pair):
        return samples[pair[1]]

    sample.__annotations__["return"] = kind
    return stream.map(sample)


async def send_samples(harness, count, times):
    for _, case, number in product(range(times), range(count), range(SAMPLES)):
        await harness.send("in", (case, number), key=f"{case} {number}", wait=False)
    await harness.advance()


def generated(random):
    """Kinds whose values must come back, and kinds whose values must be refused."""
    fitting = kinds(random)
    packed = [Kind(Annotated[each.type, MsgPack], each.make) for each in random.sample(fitting, 6)]
    return [(each, True) for each in fitting + packed] + [(misfit(random), False) for _ in range(8)]


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("door", ["store", "total", "table", "hopping", "sliding", "session", "join", "key_by"])
async def test_values_come_back_or_are_refused(door, seed, caplog):
    random, topology, cases = Random(f"{door} {seed}"), Topology("t", dead_letter="dead"), {}
    chosen = generated(random)
    streams = by_case(topology, len(chosen))
    for case, (kind, fits) in enumerate(chosen):
        samples, seen = [kind.make(random) for _ in range(SAMPLES)], []
        cases[case] = kind, fits, samples, seen
        getattr(Doors(kind.type, seen.append), door)(sampled(streams[case], kind.type, samples), f"case-{case}")
    async with Harness(topology) as harness:
        await send_samples(harness, len(cases), times=2)
        letters = harness.dead_letters
    for case, (kind, fits, samples, seen) in cases.items():
        refusals = [letter.error for letter in letters if letter.record.key.startswith(b"%d " % case)]
        if fits:
            sent, back = [list(map(described, each)) for each in (samples, seen)]
            assert refusals == [], kind.type
            assert [each for each in sent if each not in back] == [], kind.type
            assert [each for each in back if each not in sent] == [], kind.type
        else:
            assert (len(refusals), seen) == (2 * SAMPLES, []), kind.type
    assert [line for line in warnings(caplog, "does not fit") if "dead-lettered" not in line] == []


async def test_values_come_back_from_a_pool_process():
    random = Random("pool")
    chosen = kinds(random)
    store = Store("kept", tuple[tuple(each.type for each in chosen)])
    samples = [tuple(each.make(random) for each in chosen) for _ in range(SAMPLES)]
    topology, seen = Topology("t"), []
    stream = sampled(by_case(topology, 1)[0], tuple, samples)
    stream.process(partial(handlers.keep, store), stores=[store], run_in="process", concurrency=1).for_each(seen.append)
    async with Harness(topology) as harness:
        for _ in range(2):
            for number in range(SAMPLES):
                await harness.send("in", (0, number), key=str(number))
        assert described([await harness.get(store, str(number)) for number in range(SAMPLES)]) == described(samples)
    assert described(seen) == described(samples)


def public(chosen):
    """A secret is masked on a topic that others read, and a deque is a list there."""
    return [each for each in chosen if "Card" not in str(each.type) and "deque" not in str(each.type)]


@pytest.mark.parametrize("seed", SEEDS)
async def test_keys_come_back_and_equal_ones_count_together(seed):
    random, topology, cases = Random(f"keys {seed}"), Topology("t"), {}
    chosen = public(kinds(random))
    streams = by_case(topology, len(chosen))
    for case, kind in enumerate(chosen):
        name, keys, seen = f"case-{case}", [kind.make(random) for _ in range(SAMPLES)], []
        keyed = sampled(streams[case], int, range(SAMPLES)).key_by(keys.__getitem__, key=kind.type, name=f"by-{name}")
        keyed.records().for_each(seen.append)
        cases[name] = keys, seen, keyed.count(name=name)
    async with Harness(topology) as harness:
        await send_samples(harness, len(cases), times=1)
        for keys, seen, table in cases.values():
            assert {record.value: record.key for record in seen} == dict(enumerate(keys))
            assert [await harness.get(table, key) for key in keys] == [keys.count(key) for key in keys]


@pytest.mark.parametrize("part", range(4))
@pytest.mark.parametrize("seed", SEEDS)
async def test_keys_and_values_come_back_from_tables_and_dead_letters(seed, part):
    random, topology, cases, mended = Random(f"topics {seed}"), Topology("t", dead_letter="dead"), {}, []

    def fail_at_first(record):
        assert mended

    for number, kind in enumerate(public(kinds(random))[part::4]):
        name, seen = f"case-{number}", []
        types = {"key": kind.type, "value": kind.type}
        tables = topology.table(f"{name}-table", **types), topology.global_table(f"{name}-global", **types)
        topology.source(name, **types).records().for_each(fail_at_first).for_each(seen.append)
        cases[name] = kind, kind.make(random), kind.make(random), tables, seen
    async with Harness(topology) as harness:
        for name, (kind, key, value, *_) in cases.items():
            encode = codec_for(kind.type, name).encode
            for topic in (name, f"{name}-table", f"{name}-global"):
                await harness.send(topic, encode(value), key=encode(key), wait=False)
        await harness.advance()
        mended.append(True)
        assert await harness.replay() == len(cases)
        for _, key, value, tables, [record] in cases.values():
            assert described([record.key, record.value]) == described([key, value])
            assert described([await harness.get(table, key) for table in tables]) == described([value, value])
