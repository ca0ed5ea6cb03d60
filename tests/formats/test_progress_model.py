"""The progress encoding against a model: a position, and the set of unfinished offsets below it."""

from itertools import groupby
from random import Random

import pytest

from asyncstreams._formats import Unreadable, progress
from asyncstreams._formats.progress import Progress
from tests.formats.samples import NOON, read_progress, write_progress

SEEDS = range(120)


def random_progress(random):
    first, span = random.choice([0, 17, 3_000_000_000, 2**62]), random.choice([1, 5, 200, 200, 2000, 30_000])
    density = random.choice([0, 0.01, 0.5, 0.99, 1])
    unfinished = [offset for offset in range(first, first + span) if random.random() < density]
    runs = ([offset for _, offset in run] for _, run in groupby(enumerate(unfinished), lambda pair: pair[1] - pair[0]))
    value = Progress(first + span, [(run[0], run[-1] + 1) for run in runs], parked=random.choice([0, 10**9]))
    if random.random() < 0.5:
        value.stamps = {at: (NOON + random.randrange(9999), NOON - random.randrange(9999)) for at in unfinished[::7]}
        value.time, value.high, value.timers_due = NOON, NOON + 1, random.random() < 0.5
        value.upstream = {random.getrandbits(64): (NOON, 2, random.getrandbits(40)) for _ in range(random.randrange(4))}
    return value


def unfinished(value):
    return {offset for start, end in value.gaps for offset in range(start, end)}


def test_progress_comes_back_as_it_was_written():
    for seed in SEEDS:
        value = random_progress(Random(seed))
        text = write_progress(value)
        summary = progress.decode_summary(text.decode("ascii"))
        assert read_progress(text) == value, seed
        assert summary.offset == min(unfinished(value), default=value.position), seed
        assert summary.unfinished == len(unfinished(value)), seed


@pytest.mark.parametrize("limit", [0, 30, 64, 300, 4096])
def test_oversized_progress_is_cut_from_the_top_until_it_fits(limit):
    cuts = 0
    for seed in SEEDS:
        value = random_progress(Random(seed))
        text = progress.encode_within(value, limit)
        kept = read_progress(text.encode()) if text else Progress(value.offset)
        assert len(text) <= limit, seed
        assert kept.offset == value.offset and kept.position <= value.position, seed
        assert unfinished(kept) == {offset for offset in unfinished(value) if offset < kept.position}, seed
        assert kept.stamps == {at: stamp for at, stamp in value.stamps.items() if at < kept.position}, seed
        if len(write_progress(value)) <= limit:
            assert kept == value, seed
        else:
            cuts += 1
            assert limit < 4096 or value.stamps or len(text) > limit * 0.7, f"seed {seed} forgot more than it had to"
    assert cuts


def test_detail_that_belongs_to_another_commit_is_refused():
    summary = progress.decode_summary(write_progress(Progress(20, [(5, 7)])).decode())
    for detail in (b"", b"\xff", progress.encode_detail(Progress(20, [(5, 6)])), summary.detail[:4]):
        with pytest.raises(Unreadable, match="damaged"):
            progress.decode(summary, detail)
