import asyncio
import json
from typing import Annotated

import pytest

from asyncstreams import RecordError, Reject, Retry, Store, Topology, UsageError
from asyncstreams.testing import Harness
from tests.flow.rig import Spy, always, dead, one_step, only, outputs, send_all
from tests.support.checkers import ExactlyOnce, History, Input, KeyOrder, NoLoss, Output, WholeRecords

NO_TOPIC = {"dead_letter": None}


async def test_without_a_dead_letter_topic_a_failure_stops_the_app_and_loses_nothing():
    bad = {1}
    async with Harness(one_step(Spy(only(bad, KeyError("x"))), name="look-up", settings=NO_TOPIC)) as harness:
        with pytest.raises(
            RecordError, match=r"look-up failed on topic in, partition 0, offset 1.*dead_letter"
        ) as stop:
            await send_all(harness, range(3), key=lambda _: "k")
        assert isinstance(stop.value.__cause__, KeyError)
        assert outputs(harness) == [0]
        bad.clear()
        await harness.restart()
        assert outputs(harness) == [0, 1, 2]


@pytest.mark.parametrize(
    ("setting", "option", "letters"),
    [(None, None, [1]), ("skip", None, []), (None, "skip", []), ("stop", "dead_letter", [1])],
)
async def test_a_steps_policy_beats_the_setting(setting, option, letters):
    spy = Spy(only({1}, OSError()))
    async with Harness(one_step(spy, on_error=option, settings={"on_error": setting})) as harness:
        await send_all(harness, range(3), key=lambda _: "k")
        await harness.restart(crash=True)
        assert (outputs(harness), dead(harness), spy.values) == ([0, 2], letters, [0, 1, 2])


async def test_a_step_can_stop_an_app_that_has_dead_letters():
    async with Harness(one_step(Spy(always(Reject())), on_error="stop")) as harness:
        with pytest.raises(RecordError):
            await harness.send("in", 1, key="k")
        assert dead(harness) == []


async def test_dead_lettering_needs_a_topic():
    with pytest.raises(UsageError, match="dead_letter"):
        async with Harness(one_step(abs, on_error="dead_letter", settings=NO_TOPIC)):
            pass


async def test_a_record_that_is_given_up_leaves_nothing_on_any_branch():
    count, fired = Store("count", int), []

    def tally(record, ctx):
        ctx.state(count).set(ctx.state(count).get(0) + 1)
        ctx.schedule(str(record.value), after=1, clock="wall")
        ctx.emit(record.value)

    topology = Topology("flow", dead_letter="dead")
    source = topology.source("in", value=int)
    source.sink("copies")
    tallied = source.process(tally, stores=[count], on_timer=lambda timer, _: fired.append(timer.name), name="tally")
    tallied.map(Spy(only({1}, OSError()))).sink("out")
    async with Harness(topology) as harness:
        await send_all(harness, range(3), key=lambda _: "k")
        await harness.advance(5)
        assert outputs(harness) == outputs(harness, "copies") == [0, 2]
        assert (await harness.get(count, "k"), fired) == (2, ["0", "2"])


@pytest.mark.parametrize("on_error", [None, "skip"])
async def test_a_failing_timer_stops_the_app_unless_it_is_skipped(on_error):
    timer = Spy(always(OSError()))
    topology = one_step(
        lambda _, ctx: ctx.schedule("t", after=1, clock="wall"),
        kind="process",
        name="timed",
        on_timer=lambda fired, _: timer(fired.name),
        on_error=on_error,
        retry=Retry(2),
    )
    async with Harness(topology) as harness:
        await harness.send("in", 1, key="k")
        if on_error:
            await harness.advance(60)
        else:
            with pytest.raises(RecordError, match="no record to dead-letter"):
                await harness.advance(60)
        assert (timer.values, dead(harness)) == (["t", "t"], [])


async def refuse_batch(values):
    await asyncio.sleep(1)
    raise OSError


@pytest.mark.parametrize(
    ("handler", "kind"),
    [(Spy(always(OSError()), seconds=1), "map"), (lambda value: 1 / 0, "map"), (refuse_batch, "map_batch")],
)
async def test_an_outage_dead_letters_no_more_than_the_failure_limit(handler, kind):
    async with Harness(one_step(handler, kind=kind, settings={"failure_limit": 7}), partitions=3) as harness:
        with pytest.raises(RecordError, match="given up 7 records in a row"):
            await send_all(harness, range(200))
            await harness.advance(5)
        assert len(dead(harness)) == 7


async def test_skips_count_towards_the_failure_limit():
    async with Harness(one_step(Spy(always(OSError())), on_error="skip")) as harness:
        await send_all(harness, range(999))
        with pytest.raises(RecordError, match="1000 records in a row"):
            await harness.send("in", 999, key="k")


@pytest.mark.parametrize("kind", ["map", "map_batch"])
async def test_a_success_of_the_step_starts_the_count_again(kind):
    def thirds(value):
        return 1 // (value == [0] or value == 0)

    handler = thirds if kind == "map" else lambda values: [thirds(values)]
    async with Harness(one_step(handler, kind=kind, settings={"failure_limit": 3})) as harness:
        await send_all(harness, [1, 2, 0] * 5, key=lambda _: "k")
        await harness.advance(5)
        assert len(dead(harness)) == 10


async def test_another_steps_successes_do_not_hide_an_outage():
    topology = Topology("flow", dead_letter="dead", failure_limit=3)
    odd, even = topology.source("in", value=int).map(Spy()).branch(lambda value: value % 2)
    odd.map(Spy(always(OSError()))).merge(even.map(Spy())).sink("out")
    async with Harness(topology) as harness:
        with pytest.raises(RecordError, match="3 records in a row"):
            await send_all(harness, range(20), key=lambda _: "k")


async def test_the_failure_limit_can_be_lifted():
    async with Harness(one_step(Spy(always(OSError())), settings={"failure_limit": None})) as harness:
        await send_all(harness, range(1200))
        assert len(dead(harness)) == 1200


async def test_a_dead_letter_is_the_original_record_and_what_happened_to_it():
    ids = []

    def spoil(record):
        ids.append(record.id)
        record.value["n"] = "changed"
        raise ValueError("line\nbreak \udc80")

    topology = Topology("flow", dead_letter="dead")
    topology.source("in", key=bytes).records().map(spoil, retry=Retry(2, delay=0)).sink("out")
    headers = [("trace", b"\xff"), ("trace", None)]
    async with Harness(topology, partitions=2, start=9_000_000) as harness:
        await harness.send("in", b'{ "n":  1.50 }', key=b"\xfe", headers=headers, timestamp=5, partition=1)
        [raw], [letter] = harness.read("dead", bytes, key=bytes), harness.dead_letters
    facts = {"letter": "1", "group": "flow", "step": "spoil", "error": "ValueError: line\nbreak \\udc80"}
    facts |= {"attempts": "2", "id": ids[0], "topic": "in", "partition": "1", "offset": "0", "timestamp": "5"}
    assert (raw.key, raw.value, raw.timestamp_ms) == (b"\xfe", b'{ "n":  1.50 }', 9_000_000)
    assert list(raw.headers) == [*headers, *((f"asyncstreams.{name}", text.encode()) for name, text in facts.items())]
    assert (letter.record.value, list(letter.record.headers), letter.id) == (raw.value, headers, ids[0])


async def test_an_errors_text_reaches_the_log_as_one_printable_line(caplog):
    async with Harness(one_step(Spy(always(ValueError("a\nb\x1b[2J\udc80é"))))) as harness:
        await harness.send("in", 1, key="k")
    assert "ValueError: a b\\x1b[2J\\udc80é. It was dead-lettered" in caplog.text


class Unprintable(Exception):
    def __str__(self):
        raise RuntimeError


@pytest.mark.parametrize("error", [ValueError("x" * 2_000_000), Unprintable()], ids=["huge", "unprintable"])
async def test_any_error_makes_a_bounded_letter(error):
    async with Harness(one_step(Spy(always(error)))) as harness:
        await harness.send("in", 1, key="k")
        [letter] = harness.dead_letters
    assert letter.error.startswith(type(error).__name__) and len(letter.error) < 2100


async def test_behind_a_repartition_the_letter_holds_that_stages_input():
    bad, topology = {20}, Topology("flow", dead_letter="dead")
    rekeyed = topology.source("in", value=int).map(lambda value: value * 10).key_by(str, name="by", key=str, value=int)
    rekeyed.map(Spy(only(bad, OSError()))).sink("out")
    async with Harness(topology, partitions=2) as harness:
        await harness.send("in", 2, key="k")
        [letter] = harness.dead_letters
        assert (letter.record.topic, letter.record.key, letter.record.value) == ("flow.by.repartition", b"20", b"20")
        bad.clear()
        assert (await harness.replay(), outputs(harness)) == (1, [20])


async def test_a_replay_keeps_id_and_position_reruns_the_stage_and_happens_once():
    bad, seen = {1, 2}, []
    topology = Topology("flow", dead_letter="dead")
    records = topology.source("in", value=int).records().for_each(seen.append)
    records.map(lambda record: record.value).map(Spy(only(bad, OSError()))).sink("out")
    async with Harness(topology, partitions=2) as harness:
        for value in range(3):
            await harness.send("in", value, key="k", headers={"h": "v"}, timestamp=value)
        bad.clear()
        assert await harness.replay(where=lambda letter: letter.record.value == b"2") == 1
        await harness.restart(crash=True)
        assert [await harness.replay(), await harness.replay()] == [1, 0]
        assert (outputs(harness), len(harness.read("in"))) == ([0, 2, 1], 3)
        assert {record.headers for record in harness.read("out")} == {(("h", b"v"),)}
    assert seen[3:] == [seen[2], seen[1]]


async def test_a_replayed_letter_joins_its_keys_lane():
    bad = {0}
    spy = Spy(only(bad, OSError()), seconds=10)
    async with Harness(one_step(spy), partitions=3) as harness:
        await send_all(harness, range(3), key=lambda _: "k")
        await harness.advance(15)
        bad.clear()
        await harness.replay()
        await harness.advance(30)
        assert (outputs(harness), spy.peak) == ([1, 2, 0], 1)


async def test_a_letter_that_fails_again_is_a_new_letter_for_the_same_record():
    bad = {1}
    async with Harness(one_step(Spy(only(bad, OSError())))) as harness:
        await harness.send("in", 1, key="k", headers={"h": "v"})
        assert [await harness.replay(), await harness.replay()] == [1, 1]
        assert harness.dead_letters == [harness.dead_letters[0]] * 3
        assert len({len(record.headers) for record in harness.read("dead")}) == 1
        bad.clear()
        assert [await harness.replay(), await harness.replay(), outputs(harness)] == [1, 0, [1]]


async def test_with_one_key_in_a_hundred_failing_the_rest_finish():
    inputs = [Input(id, str(id % 200)) for id in range(1000)]
    failing = {record.id for record in inputs if record.key in ("7", "150")}
    async with Harness(one_step(Spy(only(failing, OSError()), 0.01), retry=Retry(3)), partitions=2) as harness:
        await send_all(harness, range(1000), key=lambda id: str(id % 200))
        await harness.advance(5)
        history = History(inputs, outputs=[*map(Output, outputs(harness))], failing=failing, dead_letters=dead(harness))
    history.check(KeyOrder(repeats=False), NoLoss(), ExactlyOnce(), WholeRecords())


class Brittle:
    """A serde that cannot read or write 13."""

    def encode(self, value):
        return json.dumps(1 // (value != 13) * value).encode()

    def decode(self, data):
        return 1 // (data != b"13") * json.loads(data)


def fussy(value):
    return 1 // (value != 13)


EDGES = {
    "key function": lambda t: t.source("in", value=int).key_by(lambda value: str(fussy(value))).sink("out"),
    "timestamp function": lambda t: t.source("in", value=int, timestamp=fussy).sink("out"),
    "decoder": lambda t: t.source("in", value=Annotated[int, Brittle()]).sink("out"),
    "encoder": lambda t: t.source("in", value=int).sink("out", value=Annotated[int, Brittle()]),
    "topic function": lambda t: t.source("in", value=int).sink(lambda value: "out" * fussy(value)),
}


@pytest.mark.parametrize("edge", EDGES)
@pytest.mark.parametrize("on_error", ["stop", "dead_letter", "skip"])
async def test_the_policy_applies_to_functions_and_codecs_outside_steps(edge, on_error):
    topology = Topology("flow", dead_letter="dead", on_error=on_error)
    EDGES[edge](topology)
    async with Harness(topology) as harness:
        sending = send_all(harness, [b"12", b"13", b"14"], key=lambda _: "k")
        if on_error == "stop":
            with pytest.raises(RecordError, match=r"topic in, partition 0, offset 1.*ZeroDivisionError"):
                await sending
        else:
            await sending
            assert (outputs(harness), dead(harness)) == ([12, 14], [13] if on_error == "dead_letter" else [])


async def test_what_is_no_exception_stops_the_app_whatever_the_policy():
    async with Harness(one_step(Spy(always(SystemExit(3))), retry=Retry(None), on_error="skip")) as harness:
        with pytest.raises(RecordError, match="on_error does not apply"):
            await harness.send("in", 1, key="k")
