"""`app.send` and `ctx.send`."""

import asyncio
import re
from dataclasses import dataclass
from datetime import datetime
from typing import Annotated

import pytest

from asyncstreams import BrokerError, Reject, Retry, Topology, UsageError
from asyncstreams._broker.protocol import Partition, Refused, Unavailable
from asyncstreams._codecs import Pending
from asyncstreams._formats.partitioner import partition_of
from asyncstreams.testing import Harness
from tests.runtime.fleet import EPOCH, now, until
from tests.support.outsider import Outsider


@dataclass
class Order:
    cents: int


class Shouting:
    def encode(self, value):
        return value.upper().encode()

    def decode(self, data):
        return data.decode().lower()


Shouted = Annotated[str, Shouting()]


def shop():
    topology = Topology("app")
    orders = topology.source("in", key=int, value=Order)
    orders.sink("out")
    orders.map(str).sink("loud", value=Shouted)
    topology.source(re.compile(r"feed-\d"), value=Shouted).sink("fed")
    topology.table("prices", value=int)
    return topology


@pytest.fixture
async def member(fleet):
    fleet.cluster.create_topic("in", 4)
    fleet.cluster.create_topic("prices", 1)
    member = fleet.start(shop())
    await member.started()
    await until(lambda: len(member.tasks) == 5)
    member.network.seen.clear()
    return member


def stored(fleet, topic):
    partitions = [Partition(topic, number) for number in range(fleet.cluster.topics()[topic])]
    return [record for partition in partitions for record in fleet.cluster.records(partition)]


def values(fleet, topic):
    return [record.value for record in stored(fleet, topic)]


async def unreachable(request):
    raise Unavailable("no leader")


async def test_a_record_sent_to_a_source_is_placed_by_its_key_and_handled(fleet, member):
    await member.app.send("in", Order(5), 17, timestamp=EPOCH - 5, headers={"by": "me"})
    (record,) = fleet.cluster.records(Partition("in", partition_of(b"17", 4)))
    assert (record.key, record.value, record.timestamp) == (b"17", b'{"cents":5}', EPOCH - 5)
    assert list(record.headers) == [("by", b"me")]
    await until(lambda: fleet.read() == [{"cents": 5}])


@pytest.mark.parametrize(
    ("topic", "value", "key", "written"),
    [
        ("loud", "hey", 3, (b"3", b"HEY")),
        ("feed-1", "hey", "k", (b"k", b"HEY")),
        ("prices", None, "k", (b"k", None)),
        ("other", Order(1), "k", (b"k", b'{"cents":1}')),
        ("other", "text", None, (None, b"text")),
    ],
)
async def test_each_topic_gets_the_codecs_that_the_topology_has_for_it(fleet, member, topic, value, key, written):
    await member.app.send(topic, value, key)
    assert [(record.key, record.value) for record in stored(fleet, topic)] == [written]


@pytest.mark.parametrize(
    ("topic", "value", "options", "complaint"),
    [
        ("in", {"cent": 1}, {}, "Cannot send to in. The value does not fit its type, Order: .*cents"),
        ("in", None, {}, "The value does not fit"),
        ("in", Order(1), {"key": "7"}, "The key does not fit its type, int"),
        ("prices", 1, {}, "read as a table, so each record needs a key"),
        ("other", object(), {}, "The value cannot be encoded"),
        pytest.param("other", "x" * 2_000_000, {}, "other takes at most", id="too large"),
        ("other", 1, {"headers": {"a": 1}}, "A header is a str"),
        ("other", 1, {"timestamp": datetime(2024, 1, 1)}, "no time zone"),
        ("other", 1, {"timestamp": -1}, "before 1970"),
        ("other", 1, {"timestamp": float("inf")}, "timestamp"),
        ("app.prices.changelog", 1, {"key": "k"}, "internal topic"),
        ("no good", 1, {}, "The topic to send to must be"),
        (["in"], 1, {}, "The topic to send to must be"),
    ],
)
async def test_what_does_not_fit_is_refused_before_it_is_written(member, topic, value, options, complaint):
    with pytest.raises(UsageError, match=complaint):
        await member.app.send(topic, value, **options)
    assert not member.network.seen["init_producer"]


async def test_a_misspelt_topic_is_warned_of(member, caplog):
    await member.app.send("price", 1)
    await member.app.send("tokens", 1)
    assert [message for message in caplog.messages if "A send" in message] == [
        "A send has created the topic price, which the topology does not name. Did you mean prices?"
    ]


async def test_a_missing_topic_is_not_created_against_the_setting(fleet):
    topology = Topology("app", create_topics=False)
    topology.source("in").for_each(print)
    fleet.cluster.create_topic("in", 1)
    member = fleet.start(topology)
    await member.started()
    with pytest.raises(BrokerError, match=r"Cannot send to inn\. That topic does not exist.*Did you mean in\?"):
        await member.app.send("inn", 1)


async def test_concurrent_sends_share_a_producer_and_requests_and_keep_their_order(fleet, member):
    await asyncio.gather(*(member.app.send("other", number, "k") for number in range(500)))
    assert values(fleet, "other") == [b"%d" % number for number in range(500)]
    assert member.app.status().sent == 500
    assert member.network.seen["init_producer"] == 1
    assert member.network.seen["send"] <= 20  # This broker takes 50 in a batch.


async def test_no_send_overtakes_one_that_waits_for_a_schema(fleet):
    class Slow(Shouting):
        known = False

        def encode(self, value):
            if value == "new" and not self.known:
                raise Pending(self.learn)
            return super().encode(value)

        async def learn(self):
            await asyncio.sleep(1)
            self.known = True

    topology = Topology("app")
    topology.source("in").sink("out", value=Annotated[str, Slow()])
    fleet.cluster.create_topic("in", 1)
    member = fleet.start(topology)
    await member.started()
    await asyncio.gather(*(member.app.send("out", value, "k") for value in ("old", "new", "last")))
    assert values(fleet, "out") == [b"OLD", b"NEW", b"LAST"]


@pytest.mark.parametrize("allowed_at_first", [False, True])
async def test_a_refused_topic_fails_no_other(fleet, member, allowed_at_first):
    async def guard(request):
        if request.partition.topic == "loud":
            raise Refused("Allow Write on topic loud")
        return request.apply()

    await member.app.send("out", 0, 1)
    if allowed_at_first:
        await member.app.send("loud", "a", 1)
    member.network.always("send", guard)
    ends = await asyncio.gather(member.app.send("out", 1, 1), member.app.send("loud", "b", 1), return_exceptions=True)
    assert [end and (type(end), str(end)) for end in ends] == [None, (BrokerError, "Allow Write on topic loud")]
    assert values(fleet, "out") in ([b"0", b"1"], [b"0", b"1", *[b"1"] * allowed_at_first])


async def test_the_host_waits_out_a_short_outage_and_is_told_of_a_long_one(fleet, member):
    member.network.once("send", unreachable, unreachable)
    await member.app.send("other", 1, "k")
    member.network.always("send", unreachable)
    began = now()
    with pytest.raises(BrokerError, match="other was not acknowledged within 30 s"):
        await member.app.send("other", 2, "k")
    assert now() - began == pytest.approx(30)
    member.network.always("send", None)
    await member.app.send("other", 3, "k")
    assert values(fleet, "other") == [b"1", b"3"]


async def test_a_stop_waits_for_sends_and_then_refuses_them(fleet, member):
    async def slowly(request):
        await asyncio.sleep(1)
        return request.apply()

    member.network.always("send", slowly)
    sending = asyncio.create_task(member.app.send("other", 1))
    await member.stop()
    await sending
    assert values(fleet, "other") == [b"1"]
    with pytest.raises(UsageError, match="The app has stopped"):
        await member.app.send("other", 2)


@pytest.mark.parametrize("stuck", ["send", "topic_config"])
async def test_a_stop_in_an_outage_ends_the_sends(member, stuck):
    member.network.always(stuck, unreachable)
    sending = asyncio.create_task(member.app.send("other", 1))
    await member.stop()
    with pytest.raises(BrokerError, match="not acknowledged before the app stopped"):
        await sending


def handling(handler, **options):
    topology = Topology("app", dead_letter="dead")
    topology.source("in", key=int, value=int).process(handler, **options).sink("out")
    return topology


async def test_what_a_handler_sends_is_there_at_once_and_outlasts_its_failure():
    async def stream(record, ctx):
        await ctx.send("tokens", f"attempt {ctx.attempt}")
        ctx.emit("never")
        await asyncio.sleep(10)
        raise OSError if ctx.attempt == 1 else Reject

    async with Harness(handling(stream, retry=Retry()), partitions=3) as harness:
        await harness.send("in", 1, key=7, headers={"private": "x"})
        (token,) = harness.read("tokens", str, key=int)
        assert (token.key, token.value, token.headers, token.timestamp) == (7, "attempt 1", (), harness.now)
        await harness.advance(30)
        assert [token.value for token in harness.read("tokens", str)] == ["attempt 1", "attempt 2"]
        assert (harness.read("out"), len(harness.dead_letters)) == ([], 1)


async def test_a_handler_sends_with_its_own_key_another_or_none():
    async def relay(record, ctx):
        await ctx.send("copies", 1)
        await ctx.send("copies", 2, "other")
        await ctx.send("copies", 3, key=None)
        if record.value:
            await ctx.send("in", record.value - 1)

    async with Harness(handling(relay)) as harness:
        await harness.send("in", 1, key=7)
        assert [(each.key, each.value) for each in harness.read("copies")] == 2 * [("7", 1), ("other", 2), (None, 3)]


async def test_a_handler_in_a_thread_sends_through_the_app_s_loop():
    topology = handling(lambda record, ctx: asyncio.run(ctx.send("tokens", record.value)), run_in="thread")
    async with Harness(topology) as harness:
        await harness.send("in", 5, key=7)
        assert [token.value for token in harness.read("tokens")] == [5]


async def test_a_context_cannot_send_once_its_handler_has_returned():
    kept = []
    async with Harness(handling(lambda record, ctx: kept.append(ctx))) as harness:
        await harness.send("in", 5, key=7)
        with pytest.raises(UsageError, match="after its handler had returned"):
            await kept[0].send("tokens", 1)


async def test_a_handler_waits_out_an_outage_of_any_length(fleet):
    async def stream(record, ctx):
        await ctx.send("tokens", record.value)
        ctx.emit(record.value)

    fleet.cluster.create_topic("in", 1)
    member = fleet.start(handling(stream))
    await member.started()
    member.network.always("send", unreachable)
    fleet.send("1")
    await asyncio.sleep(45)
    member.network.always("send", None)
    await fleet.drained()
    assert (fleet.read("tokens"), fleet.read("dead")) == ([0], [])


async def test_on_kafka_a_send_is_read_while_its_record_is_uncommitted(kafka, unique, tmp_path):
    source, tokens, sink = (f"{unique}-{name}" for name in ("in", "tokens", "out"))
    sent, release = asyncio.Event(), asyncio.Event()

    async def stream(record, ctx):
        await asyncio.gather(*(ctx.send(tokens, number) for number in range(200)))
        sent.set()
        await release.wait()
        ctx.emit(record.value)

    topology = Topology(unique, brokers=kafka, state_dir=tmp_path, guarantee="exactly_once")
    topology.source(source, value=Order).process(stream).sink(sink)
    outsider = Outsider(kafka)
    try:
        outsider.create(source, 2)
        async with topology.running() as app:
            await app.send(source, Order(5), key="k")
            await asyncio.wait_for(sent.wait(), 30)
            found = await asyncio.to_thread(outsider.read, tokens)
            release.set()
    finally:
        outsider.close()
    assert [(each.key(), int(each.value())) for each in found] == [(b"k", number) for number in range(200)]
