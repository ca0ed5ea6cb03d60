"""Ids are unique where branches meet, and those that were unique already stay as they were."""

from hashlib import blake2b

import pytest

from asyncstreams import Topology
from asyncstreams.testing import Harness


def source_id(offset):
    """As docs/formats.md gives it."""
    return blake2b(f"ledger transfers 0 {offset}".encode(), digest_size=16).hexdigest()


def negate(amount: int) -> int:
    return -amount


def double(amount: int) -> int:
    return 2 * amount


async def keep(amount: int) -> int:
    return amount


def twice(amount: int) -> list[int]:
    return [amount, amount + 1]


def rekey(stream, name):
    return stream.key_by(lambda amount: name, name=name, key=str)


async def posted(build, amounts=(100,)):
    """The amount and id of each record at the end of what `build` makes of the source."""
    topology = Topology("ledger")
    stream = build(topology.source("transfers", value=int))
    stream.records().map(lambda record: (record.value, record.id), name="post").sink("posted")
    async with Harness(topology) as harness:
        for amount in amounts:
            await harness.send("transfers", amount, key="ada")
        return [record.value for record in harness.read("posted", tuple[int, str])]


def two_diamonds(stream):
    first = stream.merge(stream.map(negate))
    return first.merge(first.map(double))


def children_on_both_branches(stream):
    children = stream.flat_map(twice)
    return children.map(keep).merge(children.map(negate))


MEETINGS = {
    "two branches": (lambda s: s.map(negate).merge(s.map(keep)), [-100, 100]),
    "three branches": (lambda s: s.merge(s.map(negate), s.map(double)), [-100, 100, 200]),
    "itself": (lambda s: s.merge(s), [100, 100]),
    "merge of a merge": (lambda s: s.merge(s.map(negate)).merge(s.map(double)), [-100, 100, 200]),
    "two merges": (lambda s: s.merge(s.map(negate)).merge(s.map(double).merge(s)), [-100, 100, 100, 200]),
    "in a row": (two_diamonds, [-200, -100, 100, 200]),
    "children": (children_on_both_branches, [-101, -100, 100, 101]),
    "a total": (lambda s: s.merge(s.count(name="n").changes()), [1, 100]),
    "before key_by": (lambda s: rekey(s.merge(s.map(negate)), "all"), [-100, 100]),
    "behind key_by": (lambda s: rekey(s, "to").merge(rekey(s.map(negate), "from")), [-100, 100]),
    "one behind key_by": (lambda s: s.merge(rekey(s.map(negate), "from")), [-100, 100]),
    "three key_by": (lambda s: rekey(s, "a").merge(rekey(s, "b")).merge(rekey(s, "c")), [100, 100, 100]),
}


@pytest.mark.parametrize(("build", "amounts"), MEETINGS.values(), ids=MEETINGS)
async def test_branches_that_meet_again_have_ids_of_their_own(build, amounts, caplog):
    found = await posted(build)
    ids = [id for _, id in found]
    assert sorted(amount for amount, _ in found) == amounts
    assert len(set(ids)) == len(ids)
    assert await posted(build) == found
    assert "same id" not in caplog.text


async def test_the_first_stream_of_a_merge_keeps_the_id_whichever_comes_first():
    def credit_last(stream):
        debits = stream.map(negate)
        return stream.map(keep).merge(debits)

    early, late = await posted(lambda s: s.map(keep).merge(s.map(negate))), await posted(credit_last)
    assert dict(early) == dict(late)
    assert dict(early)[100] == source_id(0)
    assert ([amount for amount, _ in early], [amount for amount, _ in late]) == ([100, -100], [-100, 100])


def by_filters(stream):
    return stream.filter(lambda amount: amount > 0), stream.filter(lambda amount: amount < 0)


def by_branch(stream):
    return stream.branch(lambda amount: amount > 0)


@pytest.mark.parametrize("split", [by_filters, by_branch])
@pytest.mark.parametrize("repartitioned", [False, True])
async def test_a_record_that_takes_one_branch_keeps_its_id(split, repartitioned, caplog):
    def build(stream):
        credits, debits = split(stream)
        return rekey(credits, "to").merge(rekey(debits, "from")) if repartitioned else credits.merge(debits)

    assert await posted(build, [5, -7]) == [(5, source_id(0)), (-7, source_id(1))]
    # Nothing tells that two filters exclude each other, and behind key_by the merge cannot see a record's twin.
    assert caplog.text.count("same id twice") == (split is by_filters and repartitioned)


async def test_a_step_on_a_branch_keeps_the_id_that_it_had_before_the_merge():
    seen = []

    def build(stream):
        return stream.merge(stream.records().for_each(lambda record: seen.append(record.id)).map(lambda _: 0))

    await posted(build)
    assert seen == [source_id(0)]


def unnamed_lines(*, earlier, **options):
    def build(stream):
        if earlier:
            stream.flat_map(lambda amount: [amount]).sink("elsewhere")
        return stream.flat_map(lambda amount: [amount, -amount], **options)

    return build


async def test_an_unnamed_step_whose_ids_depend_on_another_is_warned_of_and_a_name_keeps_them(caplog):
    alone = await posted(unnamed_lines(earlier=False))
    assert "no name of its own" not in caplog.text
    shifted = await posted(unnamed_lines(earlier=True))
    assert caplog.text.count("no name of its own") == 1
    assert "name='flat_map-2'" in caplog.text
    caplog.clear()
    assert await posted(unnamed_lines(earlier=True, name="flat_map-2")) == shifted
    assert await posted(unnamed_lines(earlier=True, name="flat_map")) == alone
    assert "no name of its own" not in caplog.text


async def test_a_letter_from_a_source_that_was_made_again_keeps_its_id_apart_from_the_new_records():
    ids, down = {}, True

    def post(record):
        if down:
            raise ConnectionError
        ids[record.value] = record.id

    topology = Topology("ledger", dead_letter="dead")
    topology.source("transfers", value=int).records().for_each(post)
    async with Harness(topology) as harness:
        await harness.send("transfers", 1, key="ada")
        harness._cluster.delete_topic("transfers")
        harness._cluster.create_topic("transfers", 1)
        await harness.restart()
        down = False
        await harness.send("transfers", 2, key="ada")
        assert await harness.replay() == 1
    assert ids[1] == source_id(0) != ids[2]
