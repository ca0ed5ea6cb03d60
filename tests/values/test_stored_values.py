"""A value comes back as it went in, or the record that wrote it fails."""

import math
from collections import Counter, deque
from dataclasses import dataclass
from datetime import UTC, datetime
from operator import add
from typing import Annotated, Any

import msgspec
import pydantic
import pytest

from asyncstreams import AsyncStreamsError, Retry, Store, Topology, Tumbling
from asyncstreams._codecs import codec_for, exact_codec
from asyncstreams.serdes import Json, MsgPack
from asyncstreams.testing import Harness
from tests.values import handlers
from tests.values.driving import errors, redeploy, values, warnings


@dataclass
class Range:
    low: float = math.inf
    high: float = -math.inf


@dataclass
class Labelled(Range):
    label: str = ""


class Login(pydantic.BaseModel):
    user_name: str = pydantic.Field(alias="userName")
    visits: int = pydantic.Field(0, serialization_alias="visitCount")
    city: str = pydantic.Field("", validation_alias=pydantic.AliasPath("address", "city"))
    note: str = pydantic.Field("", exclude=True)
    password: pydantic.SecretStr


class Session(msgspec.Struct):
    logins: list[Login]


class Opened(pydantic.BaseModel):
    id: int


class Closed(pydantic.BaseModel):
    id: int


class Recent(pydantic.BaseModel):
    pages: deque[int]


LOGIN = Login(userName="ada", visits=3, address={"city": "Oslo"}, note="new", password="hunter2")


def tally(seen, status):
    seen[status] = seen.get(status, 0) + 1
    return seen


async def totals(factory, fold, inputs, **options):
    topology = Topology("t", dead_letter="dead")
    table = topology.source("in").aggregate(factory, fold, name="total", **options)
    async with Harness(topology) as harness:
        for each in inputs:
            await harness.send("in", each, key="k")
        return await harness.get(table, "k"), {each.record.offset: each.error for each in harness.dead_letters}


@pytest.mark.parametrize("kind", [dict[int, int], Counter[int], Annotated[dict, MsgPack]])
async def test_a_tally_by_integer_adds_up(kind):
    assert await totals(Counter, tally, [404, 404, 500, 404], value=kind) == ({404: 3, 500: 1}, {})


@pytest.mark.parametrize(("factory", "fix"), [(dict, "dict[int, ...]"), (Counter, "Counter[int]")])
async def test_integer_keys_that_are_not_declared_fail_their_own_record(factory, fix):
    total, failed = await totals(factory, tally, ["ok", 404, "ok"])
    assert (total, list(failed)) == ({"ok": 2}, [1])
    assert "total" in failed[1] and fix in failed[1]


async def test_a_float_in_an_integer_total_fails_its_own_record():
    total, failed = await totals(int, add, [1, 0.5, 2])
    assert (total, list(failed)) == (3, [1])
    assert "Expected `int`, got `float`" in failed[1]


async def test_an_infinity_fails_its_own_record_unless_the_serde_holds_it():
    def widen(found, reading):
        return Range(min(found.low, reading.get("low", math.inf)), max(found.high, reading.get("high", -math.inf)))

    readings = [{"low": 1.0}, {"low": 2.0, "high": 5.0}]
    total, failed = await totals(Range, widen, readings)
    assert (total, list(failed)) == (Range(2, 5), [0])
    assert "JSON cannot hold -inf" in failed[0] and "MsgPack" in failed[0]
    assert await totals(Range, widen, readings, value=Annotated[Range, MsgPack]) == (Range(1, 5), {})


@pytest.mark.parametrize("kind", [deque[int], deque, Annotated[deque[int], MsgPack]])
async def test_a_deque_keeps_its_maxlen(kind):
    def push(recent, number):
        recent.append(number)
        return recent

    total, failed = await totals(lambda: deque(maxlen=2), push, [1, 2, 3], value=kind)
    assert (total, total.maxlen, failed) == (deque([2, 3]), 2, {})


async def test_counters_and_deques_are_plain_json_on_a_topic():
    topology = Topology("t")
    pairs = topology.source("in", value=tuple[Counter[int], deque[datetime]])
    pairs.map(lambda pair: [pair[0].most_common(1), deque([pair[1].popleft().year], 5)]).sink("out")
    async with Harness(topology) as harness:
        await harness.send("in", b'[{"1":2,"3":4},["2026-01-01T00:00:00Z"]]', key="k")
        assert values(harness) == [[[[3, 4]], [2026]]]


@pytest.mark.parametrize(
    ("kind", "value"),
    [
        (Login, LOGIN),
        (dict[str, Login], {"a": LOGIN}),
        (Session, Session([LOGIN])),
        (Annotated[Login, Json], LOGIN),
        (Annotated[Login, MsgPack], LOGIN),
    ],
)
def test_aliases_and_secrets_are_kept_in_bytes_that_the_plain_codec_reads(kind, value):
    """The first release reads state with the plain codec."""
    assert codec_for(kind, "t").decode(exact_codec(kind, "t", "It").encode(value)) == value


async def test_a_sink_behind_a_key_by_still_masks_secrets_and_uses_aliases():
    seen = []
    topology = Topology("t")
    logins = topology.source("in").map(lambda _: LOGIN).key_by(lambda _: "ada", name="by-user", key=str, value=Login)
    logins.for_each(seen.append).sink("out")
    async with Harness(topology) as harness:
        await harness.send("in", {}, key="k")
        assert seen == [LOGIN]
        assert values(harness) == [{"userName": "ada", "visitCount": 3, "city": "Oslo", "password": "**********"}]


@pytest.mark.parametrize(
    ("kind", "value", "message"),
    [
        (list[float | None], [math.nan], r"JSON cannot hold the nan at `\$\[0\]`"),
        (dict, {"hunter2": {1: "a"}}, r"the int keys at `\$\[...\]`"),
        (Range, Labelled(1, 2, "hunter2"), "the Labelled at `.` would come back as Range"),
        (Opened | Closed, Closed(id=1), "the Closed at `.` would come back as Opened"),
        (float, 2**60 + 1, "the int at `.` would come back as float"),
        (int, True, "Expected `int`, got `bool`"),
        (Annotated[int, msgspec.Meta(ge=0)], -1, "Expected `int` >= 0"),
        (Any, deque([1]), "the deque at `.` would come back as list"),
        (Opened, Opened.model_construct(), r"Field required - at `\$.id`"),
    ],
)
def test_a_refusal_says_where_and_quotes_nothing(kind, value, message):
    with pytest.raises(ValueError, match=message) as caught:
        exact_codec(kind, "t", "The value for things").encode(value)
    assert str(caught.value).startswith("The value for things") and "hunter2" not in str(caught.value)


async def test_a_value_that_only_changes_shape_goes_on_working_with_one_warning(caplog):
    at = datetime(2026, 1, 1, tzinfo=UTC)
    total, failed = await totals(list, lambda seen, number: [*seen, (number, at)], [1, 2])
    assert (total, failed) == ([[1, "2026-01-01T00:00:00Z"], [2, "2026-01-01T00:00:00Z"]], {})
    [warning] = warnings(caplog, "total")
    assert "the tuple at `$[0]` would come back as list" in warning


def test_a_maxlen_that_pydantic_cannot_keep_is_warned_of(caplog):
    codec = exact_codec(Recent, "t", "It")
    assert codec.encode(Recent.model_construct(pages=deque([1], 2))) == b'{"pages":[1]}'
    assert len(warnings(caplog, "without its maxlen")) == 1


async def test_a_serde_of_your_own_may_leave_things_out(caplog):
    class Lowered:
        def encode(self, value):
            return value.lower().encode()

        def decode(self, data):
            return data.decode()

    assert await totals(str, add, ["A", "B"], value=Annotated[str, Lowered]) == ("ab", {})
    assert len(warnings(caplog, "another value")) == 1


def changing(keeper, kind):
    """An app that keeps values of `kind` under the name `kept`, and reads them for the next record of their key."""
    topology = Topology("t", dead_letter="dead")
    stream = topology.source("in", value=kind)
    if keeper == "total":
        stream.reduce(lambda _, new: new, name="kept")
    elif keeper == "window":
        stream.window(Tumbling(60)).reduce(lambda _, new: new, name="kept")
    elif keeper == "join":
        stream.join(topology.source("other", value=kind), within=60, name="kept")
    else:
        stream.join(topology.table("other", value=kind, name="kept"))
    return topology


@pytest.mark.parametrize("keeper", ["total", "window", "join", "table"])
async def test_state_that_no_longer_decodes_stops_the_app(keeper):
    async with Harness(changing(keeper, int)) as harness:
        await harness.send("other" if keeper in ("join", "table") else "in", 1, key="k")
        await redeploy(harness, changing(keeper, list[int]))
        with pytest.raises(AsyncStreamsError, match=r"state in .*kept cannot be read as list\[int\].*new name"):
            await harness.send("in", [2], key="k")
        assert errors(harness) == []


def processing(handler, store, **options):
    topology = Topology("t", dead_letter="dead")
    topology.source("in", value=str).process(handler, stores=[store], **options)
    return topology


@pytest.mark.parametrize("run_in", [None, "thread", "process"])
async def test_a_handler_cannot_hide_state_that_no_longer_decodes(run_in):
    options = {"retry": Retry(None), "run_in": run_in, "concurrency": 1}
    for reaction in ("raises", "catches", "replaces"):
        async with Harness(processing(handlers.count, handlers.counted)) as harness:
            for key in ("read", "overwritten"):
                await harness.send("in", "", key=key)
            await redeploy(harness, processing(handlers.append, handlers.listed, **options))
            await harness.send("in", "never reads", key="overwritten")
            assert await harness.get(handlers.listed, "overwritten") == ["never reads"]
            with pytest.raises(AsyncStreamsError, match="state in kept cannot be read"):
                await harness.get(handlers.listed, "read")
            with pytest.raises(AsyncStreamsError, match="state in kept cannot be read"):
                await harness.send("in", reaction, key="read")
            assert errors(harness) == []


@pytest.mark.parametrize("kind", [dict, Opened, Annotated[dict, Json]])
async def test_json_may_start_with_a_byte_order_mark(kind):
    marked = '{"id":12}'.encode("utf-8-sig")
    topology = Topology("t")
    orders = topology.source("in", value=kind)
    orders.join(topology.table("rows", value=kind)).join(topology.global_table("all", value=kind)).sink("out")
    topology.source("plain", value=kind).sink("copied")
    async with Harness(topology) as harness:
        for topic in ("rows", "all", "in", "plain"):
            await harness.send(topic, marked, key="k")
        assert values(harness) == [[[{"id": 12}, {"id": 12}], {"id": 12}]]
        assert values(harness, "copied") == [{"id": 12}]
        [row] = harness.read("t.rows.changelog", bytes, key=bytes)
        assert row.value[2:] == b'{"id":12}'  # As the first release can read it.


async def test_get_tells_a_store_from_a_global_table_of_its_name():
    users = Store("users", int)
    topology = Topology("t")
    names = topology.global_table("users", value=str)
    topology.source("in").process(lambda _, ctx: ctx.state(users).set(1), stores=[users])
    async with Harness(topology) as harness:
        await harness.send("users", "Ada", key="ada")
        await harness.send("in", {}, key="ada")
        assert (await harness.get(users, "ada"), await harness.get(names, "ada")) == (1, "Ada")
