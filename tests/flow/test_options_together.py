"""`Retry(within=)` behind an open breaker, and `Reject` among the children of one record."""

import pytest

from asyncstreams import Breaker, Reject, Retry, RetryAfter, Topology
from asyncstreams.testing import Harness
from tests.flow.rig import Spy, always, dead, first, one_step, outputs, send_all

STEPS = {
    "map": {},
    "whole batches": {"kind": "map_batch", "size": 3},
    "batches of one": {"kind": "map_batch", "size": 1},
}


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize("attempts", [None, 2])
@pytest.mark.parametrize("reset_after", [5, 3600], ids=["with probes", "with none"])
async def test_within_gives_records_up_on_time_behind_an_open_breaker(step, attempts, reset_after):
    service = Spy(always(ConnectionError("refused")), seconds=0.1)
    breaker = Breaker(1, reset_after=reset_after)
    topology = one_step(service, retry=Retry(attempts, delay=1, within=30), breaker=breaker, **STEPS[step])
    async with Harness(topology) as harness:
        await send_all(harness, range(3))
        await harness.advance(29)
        assert dead(harness) == []
        await harness.advance(2)
        assert sorted(dead(harness)) == [0, 1, 2]
        assert {letter.error for letter in harness.dead_letters} == {"ConnectionError: refused"}
        assert harness.status().buffered == 0


async def test_within_holds_for_a_batch_that_was_taken_apart_as_the_breaker_opened():
    service = Spy(always(ConnectionError()))
    retry, breaker = Retry(2, delay=1, within=30), Breaker(2, reset_after=3600)
    async with Harness(one_step(service, kind="map_batch", retry=retry, breaker=breaker)) as harness:
        await send_all(harness, range(3))
        await harness.advance(31)
        assert (service.values, sorted(dead(harness))) == ([[0, 1, 2]] * 2, [0, 1, 2])


@pytest.mark.parametrize("pause", [1, 15], ids=["before the other came", "after it"])
async def test_within_gives_up_only_the_record_of_a_batch_whose_time_it_is(pause):
    calls = []

    async def write(rows):
        calls.append(rows)
        if len(calls) == 1:
            return [RetryAfter(pause)]
        if len(calls) == 2:
            raise ConnectionError
        return rows

    retry, breaker = Retry(None, on=KeyError, within=30), Breaker(1, reset_after=100)
    async with Harness(one_step(write, kind="map_batch", retry=retry, breaker=breaker)) as harness:
        await send_all(harness, [0])
        await harness.advance(0.1)
        await send_all(harness, [1])  # It opens the breaker.
        await harness.advance(10)
        await send_all(harness, [2])
        await harness.advance(21)
        assert dead(harness) == [1, 0]
        assert harness.dead_letters[1].error.startswith("RetryAfter")
        await harness.advance(80)
        assert (outputs(harness), calls[2:]) == ([2], [[2]])


@pytest.mark.parametrize("step", STEPS)
async def test_within_does_not_run_for_a_record_that_was_never_tried(step):
    service = Spy(lambda value, call: ConnectionError() if len(service.calls) == 1 else None)
    topology = one_step(service, retry=Retry(None, within=10), breaker=Breaker(1, reset_after=60), **STEPS[step])
    async with Harness(topology) as harness:
        await send_all(harness, [0])
        await harness.advance(1)
        await send_all(harness, [1])
        await harness.advance(61)
        assert (dead(harness), outputs(harness)) == ([0], [1])


async def test_a_breaker_that_closes_in_time_gives_nothing_up():
    service = Spy(first(2, ConnectionError()))
    async with Harness(one_step(service, retry=Retry(None, within=30), breaker=Breaker(1))) as harness:
        await send_all(harness, [0])
        await harness.advance(60)
        assert (dead(harness), outputs(harness)) == ([], [0])


def children(write, **options):
    """Each record is a count, and its children are so many numbers from 100 times that."""
    topology = Topology("flow", dead_letter="dead")
    rows = topology.source("in", value=int).flat_map(lambda count: range(100 * count, 101 * count))
    rows.map_batch(write, **options).sink("out")
    return Harness(topology)


@pytest.mark.parametrize("counts", [[13], [13, 2, 7], [3, 3]], ids=str)
@pytest.mark.parametrize("most", [1, 4])
@pytest.mark.parametrize("size", [5, 100])
async def test_reject_splits_the_children_of_one_record_until_they_pass(counts, most, size):
    written = []

    async def write(rows):
        if len(rows) > most:
            raise Reject("too many rows")
        written.extend(rows)
        return [-row for row in rows]

    async with children(write, size=size) as harness:
        await send_all(harness, counts)
        await harness.advance(1)
        assert dead(harness) == []
        for count in counts:
            own = [*range(100 * count, 101 * count)] * counts.count(count)
            assert [row for row in written if row // 100 == count] == own
            assert [-record.value for record in harness.read("out") if record.key == str(count)] == own


async def test_a_child_that_is_rejected_alone_gives_up_its_whole_record_and_no_other():
    write = Spy(lambda rows, call: Reject("bad row") if 905 in rows else None)
    async with children(write) as harness:
        await send_all(harness, [2, 9, 3])
        await harness.advance(1)
        assert (dead(harness), sorted(outputs(harness))) == ([9], [200, 201, 300, 301, 302])
    assert [905] in write.values


async def test_a_failure_between_the_parts_of_a_record_repeats_only_that_part():
    def fault(rows, call):
        if len(rows) > 2:
            return Reject("too many rows")
        return ConnectionError() if rows == [402, 403] and call == 1 else None

    write = Spy(fault)
    async with children(write, retry=Retry(2)) as harness:
        await send_all(harness, [4])
        await harness.advance(1)
        assert outputs(harness) == [400, 401, 402, 403]
    assert write.values[1:] == [[400, 401], [402, 403], [402, 403]]
