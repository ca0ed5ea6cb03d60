"""`create`, `send`, `tail`, `get`, `letters` and runs over history, on real Kafka."""

import json
import os
import pty
import re
import signal
import time
from contextlib import suppress

import pytest

from asyncstreams._cli.times import iso
from tests.support.outsider import eventually
from tests.support.registry import Registry

BASE = (int(time.time()) // 3600 - 2) * 3_600_000
HOSTILE = "\x1b[2J\x9b31m\u202e\x07\r"

SHOP = """
    from dataclasses import dataclass
    print("importing")
    Order = dataclass(type("Order", (), {"__annotations__": {"customer": str, "cents": int}}))
    def check(order: Order) -> Order:
        if order.cents < 0:
            raise (ValueError if order.cents > -9 else KeyError)(order.customer)
        return order
    topology.source("@-in", value=Annotated[Order, serdes.MsgPack]).map(check).count(name="n").changes().sink("@-out")
"""
PLAIN = "topology.source('@-in', value=int).sink('@-out')"


def orders(*pairs):
    return [{"customer": customer, "cents": cents} for customer, cents in pairs]


def on_terminal(operator, line):
    ours, theirs = pty.openpty()
    process = operator.shell.start(operator.line(line), stdout=theirs, stderr=theirs)
    os.close(theirs)
    seen = b""
    with suppress(OSError):
        while more := os.read(ours, 4096):
            seen += more
    os.close(ours)
    assert process.wait() == 0, seen
    return seen.decode().replace("\r\n", "\n")


def test_a_newcomer_gets_from_an_empty_broker_to_output(operator, unique):
    operator.app(SHOP, dead_letter="@-dead", create_topics=False)
    assert "`asyncstreams create`" in operator("send --key customer", orders(("ann", 1))).message
    assert (f"{unique}-in", 2, True) in operator.rows("create --partitions 2", "topic", "partitions", "created")
    lines = orders(("ann", 5), ("bob", 7), ("ann", -1), ("ann", 2), ("cy", -2), ("bob", -9))
    assert operator.rows("send --key customer", "sent", stdin=lines) == [6]
    assert operator.outsider.read(f"{unique}-in")[0].value()[0] == 0x82  # A MessagePack map.
    operator.run()

    assert sorted(operator.rows("tail", "key", "value")) == [("ann", 1), ("ann", 2), ("bob", 1)]
    assert operator.rows("tail --topic @-in --key ann --limit 2", "value") == orders(("ann", 5), ("ann", -1))
    assert operator.rows("get --key ann", "store", "value") == [("n", 2)]
    assert operator.rows("letters --error keyerror", "step", "key", "value") == [("check", "bob", lines[-1])]
    assert operator.rows("letters --count", "error", "count") == [("ValueError", 2), ("KeyError", 1)]


@pytest.mark.slow
def test_create_follows_the_topics_that_exist_and_may_be_repeated(operator, outsider, unique):
    operator.app("topology.source('@-in', value=int).join(topology.table('@-t', value=int | None)).sink('@-out')")
    outsider.create(f"{unique}-in", 3)
    assert "as many partitions as" in operator("create --partitions 2").message
    assert [topic for topic in outsider.topics() if unique in topic] == [f"{unique}-in"]
    assert (f"{unique}-t", 3) in operator.rows("create", "topic", "partitions")
    assert outsider.config(f"{unique}-t")["cleanup.policy"] == "compact"
    assert set(operator.rows("create", "created")) == {False}


@pytest.mark.slow
def test_a_bad_line_keeps_a_whole_file_back_and_stops_a_pipe_there(operator, outsider, shell, unique):
    operator.app("topology.source('@-in', value=dict[str, int] | None, key=int).sink('@-out')")
    operator.rows("create")
    shell.write("a.jsonl", '\ufeff{"id": 12, "n": 1}\r\n\r\n{"id": 1, "n": "x"}\r\n')
    message = operator("send --input a.jsonl --key id").message
    assert "a.jsonl, line 3" in message
    assert message.endswith("Nothing was sent.")
    assert "takes at most" in operator("send", [{"n" * 2_000_000: 1}]).message
    assert outsider.ends(f"{unique}-in") == [0]

    process = shell.start(operator.line("send --key id"))
    process.communicate((shell.folder / "a.jsonl").read_bytes())
    assert process.returncode == 1
    assert "It had sent 1 record, up to line 1 of standard input." in shell.read("log")
    operator.rows("send", stdin="null\n")
    sent = [(each.key(), each.value()) for each in outsider.read(f"{unique}-in")]
    assert sent == [(b"12", b'{"id": 12, "n": 1}'), (None, None)]


@pytest.mark.slow
def test_tail_picks_by_time_and_shows_only_what_is_committed(operator, outsider, unique):
    operator.app(PLAIN)
    operator.rows("create")
    aborting = outsider.producer(transactional_id=unique)
    aborting.init_transactions()
    aborting.begin_transaction()
    aborting.produce(f"{unique}-in", "666")
    aborting.flush()
    aborting.abort_transaction()
    operator.write("@-in", [("k", str(n), BASE + n) for n in (1, 5, 2, 9, 6)] + [(b"\xff", b"\xfe", BASE + 20)])
    eventually(lambda: outsider.is_settled(f"{unique}-in"))
    *good, bad = operator.rows("tail --topic @-in")
    assert [row["value"] for row in good] == [1, 5, 2, 9, 6]
    assert (bad["key"], bad["value"]) == ({"base64": "/w=="}, {"base64": "/g=="})
    assert "no int" in bad["value_error"]
    assert operator.rows(f"tail --topic @-in --from {iso(BASE + 5)} --to {iso(BASE + 9)}", "value") == [5, 6]
    assert f"Did you mean {unique}-in?" in operator("tail --topic @-inn").message


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["interrupt", "close", "interrupt a full pipe"])
def test_tail_follows_until_it_is_stopped(operator, outsider, shell, unique, ending):
    operator.app(PLAIN)
    operator.rows("create")
    outsider.send(f"{unique}-out", [("k", "1")])
    process = shell.start(operator.line("tail --from end"))
    shell.wait_for("Following")
    outsider.grow(f"{unique}-out", 2)
    outsider.send(f"{unique}-out", [("k", "2")] * (20_000 if "full" in ending else 1), partition=1)
    assert json.loads(process.stdout.readline())["value"] == 2
    if ending == "close":
        process.stdout.close()
    else:
        process.send_signal(signal.SIGINT)
    assert process.wait(30) == 0
    assert len(shell.read("log").splitlines()) == 1


@pytest.mark.slow
def test_no_command_lets_a_record_drive_the_terminal(operator):
    operator.app(SHOP, dead_letter="@-dead")
    on_terminal(operator, "create")
    operator.rows("send --key customer", stdin=orders((HOSTILE, 1), (HOSTILE, -1)))
    operator.run()
    for line in ("tail", "tail --topic @-in", "letters", "run --from start --log-format text"):
        seen = on_terminal(operator, line).replace("\r\x1b[K", "")
        assert "\\u009b31m" in seen
        assert not set(seen) & set("\x1b\x9b\u202e\x07\r")


@pytest.mark.slow
def test_get_reads_every_kind_of_state(operator, outsider, unique):
    operator.app("""
        from decimal import Decimal
        last = Store("last", int, ttl=60)
        def remember(record, ctx):
            ctx.state(last).set(record.value)
        def half(n: int) -> Decimal:
            return Decimal(n) / 2
        numbers = topology.source("@-in", value=int)
        numbers.process(remember, stores=[last], name="remember")
        numbers.window(Tumbling(3600)).count(name="hourly")
        numbers.key_by(half, name="half").count(name="halves")
        numbers.left_join(topology.global_table("@-names", value=str | None))
    """)
    operator.rows("create --partitions 2")
    operator.write("@-names", [("a", "old", BASE), ("a", "Ann", BASE), ("b", "Bob", BASE), ("b", None, BASE)])
    operator.write("@-in", [("b", "5", BASE), ("a", "5", BASE + 120_000)], partition=1)  # Not where murmur2 puts them.
    operator.run()
    window = {"start": iso(BASE).replace(".000", ""), "end": iso(BASE + 3_600_000).replace(".000", ""), "value": 1}
    names = f"{unique}-names"
    assert dict(operator.rows("get --key a", "store", "value")) == {"last": 5, "hourly": [window], names: "Ann"}
    assert dict(operator.rows("get --key b", "store", "value")) == {"last": None, "hourly": [window], names: None}
    assert operator.rows("get --key 2.50 --store halves", "value") == [2]
    assert "does not fit" in operator("get --key a --store halves").message
    assert "Did you mean hourly?" in operator("get --key a --store hourlyy").message


def test_a_run_over_history_prints_its_stretch_and_leaves_kafka_alone(operator, outsider, unique):
    operator.app("""
        def parity(n: int) -> str:
            return "odd" if n % 2 else "even"
        numbers = topology.source("@-in", value=Annotated[int, serdes.Long])
        numbers.key_by(parity, name="parity").window(Tumbling(60, grace=600)).count(name="n").final().sink("@-out")
    """)
    outsider.create(f"{unique}-in", 3)
    seconds = [*range(150), 100]  # The last is out of order, behind the stretch's end.
    operator.write("@-in", [(f"k{n % 7}", n.to_bytes(8), BASE + 1000 * n) for n in seconds])
    result = operator(f"run --from {iso(BASE + 50_000)} --to {iso(BASE + 120_000)}")
    counts = sorted((key, value["value"]) for _, key, value in result.rows)
    assert counts == [("even", 5), ("even", 31), ("odd", 5), ("odd", 30)]
    assert "Outputs go to standard output" in result.err
    assert [topic for topic in outsider.topics() if unique in topic] == [f"{unique}-in"]
    assert outsider.committed(unique, f"{unique}-in") == [None] * 3


@pytest.mark.slow
def test_history_has_the_live_ids_and_the_tables_of_its_time(operator, outsider, unique):
    operator.app("""
        joined = topology.source("@-in", value=int).join(topology.table("@-t", value=str | None))
        named = joined.join(topology.global_table("@-g", value=str | None))
        named.records().map(lambda record: [record.id, record.value]).sink("@-out")
    """)
    operator.rows("create --partitions 2")
    operator.write("@-g", [("k", "global", BASE + 999)])
    operator.write("@-t", [("k", "early", BASE), ("k", "late", BASE + 25)])
    operator.write("@-in", [("k", str(n), BASE + n) for n in (10, 20, 30, 40)])
    operator.run()
    live = operator.rows("tail", "value")
    ends = outsider.ends(f"{unique}-out")
    assert [value for _, value in live[1:3]] == [[[20, "early"], "global"], [[30, "late"], "global"]]
    assert operator.rows(f"run --from {iso(BASE + 15)} --to {iso(BASE + 35)}", "value") == live[1:3]
    assert outsider.ends(f"{unique}-out") == ends


@pytest.mark.slow
def test_an_interrupted_send_says_how_far_it_came(operator, outsider, shell, unique):
    operator.app(PLAIN)
    operator.rows("create")
    process = shell.start(operator.line("send"))
    process.stdin.write(b"1\n2\n")
    process.stdin.flush()
    eventually(lambda: outsider.ends(f"{unique}-in") == [2])
    process.send_signal(signal.SIGINT)
    assert process.wait(30) == 1
    assert re.fullmatch(
        r"error: Interrupted\. (It had sent 2 records, up to line 2 |The next 2 may).*\n", shell.read("log")
    )


@pytest.mark.slow
@pytest.mark.parametrize("line", ["tail --topic @-in", "run --from start"])
def test_a_closed_pipe_ends_the_output_quietly(operator, outsider, shell, unique, line):
    operator.app(PLAIN)
    operator.rows("create")
    outsider.send(f"{unique}-in", [("k", "1")] * 20_000)
    process = shell.start(operator.line(line))
    assert json.loads(process.stdout.readline())["value"] == 1
    process.stdout.close()
    assert process.wait(30) == 0
    assert "rror" not in shell.read("log")


@pytest.mark.slow
def test_the_commands_ask_a_schema_registry(operator, outsider, unique):
    with Registry() as server:
        operator.app(f"""
            import msgspec
            class Item(msgspec.Struct, frozen=True):
                name: str
            Framed = Annotated[Item, serdes.Avro(serdes.SchemaRegistry({server.url!r}))]
            items = topology.source("@-in", key=Framed, value=Framed)
            items.count(name="n")
            items.sink("@-out", value=Framed)
        """)
        operator.rows("create")
        pen = {"name": "pen"}
        operator.rows("send --key item", stdin=[{"name": "ink", "item": pen}])
        assert outsider.read(f"{unique}-in")[0].value()[5:] == b"\x06ink"
        operator.run()
        assert operator.rows('tail --key {"name":"pen"}', "key", "value") == [(pen, {"name": "ink"})]
        assert operator.rows("run --to now", "key", "value") == [(pen, {"name": "ink"})]
        assert operator.rows('get --key {"name":"pen"}', "value") == [1]


@pytest.mark.slow
def test_get_shows_the_entries_of_a_map(operator):
    operator.app("""
        from asyncstreams import MapStore
        halves, pairs = MapStore("halves", int, float), MapStore("pairs", tuple[int, int], int)
        def remember(record, ctx):
            ctx.state(halves).set(record.value, record.value / 2)
            ctx.state(halves).delete(record.value - 1)
            ctx.state(pairs).set((0, record.value % 2), record.value)
        topology.source("@-in", value=int).distinct(within=60, name="once").process(remember, stores=[halves, pairs])
    """)
    operator.rows("create")
    operator.write("@-in", [("a", number, BASE) for number in "1251"])
    operator.run()
    expected = {"halves": {"2": 1.0, "5": 2.5}, "pairs": [[[0, 0], 2], [[0, 1], 5]]}
    assert dict(operator.rows("get --key a", "store", "value")) == expected
    assert operator.rows("get --key b", "value") == [{}, {}]
