import codecs
import gzip
import re

import pytest

from tests.support.checkers import ExactlyOnce, History, Input, KeyOrder, NoLoss, Output, SerialResults

COPY = "topology.source('in').sink('out')"
RUN = "run app:topology --input in.jsonl --key id"
TEXT = '{"id": "é", "n": 1}\n{"id": "😀", "n": "a\u2028b"}\n'


@pytest.mark.parametrize(
    "content",
    [
        pytest.param(TEXT.encode(), id="plain"),
        pytest.param(TEXT.encode("utf-8-sig"), id="bom"),
        pytest.param(TEXT.replace("\n{", "\n\ufeff{").encode("utf-8-sig"), id="joined files"),
        pytest.param(TEXT.replace("\n", "\r\n").encode(), id="crlf"),
        pytest.param(TEXT.replace("\n", "\r").encode(), id="cr"),
        pytest.param(("\n \n" + TEXT.replace("\n", "\n\t\n\n")).encode(), id="blank lines"),
        pytest.param(TEXT.rstrip().encode(), id="no last newline"),
        pytest.param(TEXT.replace("\n", "\r\n").encode("utf-16"), id="utf-16"),
        pytest.param(codecs.BOM_UTF16_BE + TEXT.encode("utf-16-be"), id="utf-16-be"),
        pytest.param(TEXT.encode("utf-16-le"), id="utf-16-le without bom"),
        pytest.param(("\n" + TEXT).encode("utf-16-be"), id="utf-16-be without bom"),
    ],
)
def test_each_form_of_a_file_gives_the_same_records(shell, content):
    shell.app(COPY)
    shell.write("in.jsonl", content)
    assert shell(RUN).rows == [("out", "é", {"id": "é", "n": 1}), ("out", "😀", {"id": "😀", "n": "a\u2028b"})]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_lines_are_counted_across_chunks(shell, encoding):
    shell.app("topology.source('in', value=str, order='none').records().map(lambda record: record.offset).sink('out')")
    shell.write("in.jsonl", ('"😀"\r\n\r\n' * 20_000).encode(encoding))
    assert [row[2] for row in shell("run app:topology --input in.jsonl").rows] == list(range(1, 40_000, 2))


def test_an_empty_file_is_no_error(shell):
    shell.app(COPY)
    shell.write("in.jsonl", "")
    result = shell(RUN)
    assert result.rows == []
    assert "0 lines in" in result.err


TYPED = """
    from dataclasses import dataclass
    @dataclass
    class Row:
        id: str
        n: int
    async def invert(row: Row) -> float:
        return 1 / row.n
    topology.source("in", value=Row).map(invert).sink("out")
"""


@pytest.mark.parametrize(
    ("line", "says"),
    [
        (b'{"id": "b", "n": ', "DecodeError"),
        (b'{"ID": "b", "n": 1}', "no field 'id'"),
        (b'{"id": "b", "n": "one"}', "Expected `int`, got `str`"),
        (b'{"id": "b\xe9", "n": 1}', "Invalid UTF-8"),
        (b'{"id": {}, "n": 1}', "does not fit the key type"),
        (b'[{"id": "b", "n": 1}]', "not an array"),
    ],
)
def test_a_bad_line_is_named_and_those_before_it_are_printed(shell, line, says):
    shell.app(TYPED)
    shell.write("first.jsonl", [{"id": "a", "n": 1}] * 2)
    shell.write("in.jsonl", b'\r\n{"id": "a", "n": 1}\r\n\r\n' + line + b"\r\n")
    result = shell("run app:topology --input first.jsonl --input in.jsonl --key id")
    assert result.status == 1
    assert "in.jsonl, line 4" in result.message
    assert says in result.message
    assert result.out.count("\n") == 3


@pytest.mark.parametrize(
    ("content", "says"),
    [
        (b'[\n  {"id": 1}\n]', "line 1: This is JSON spread over many lines"),
        (gzip.compress(TEXT.encode()), "is a gzip file"),
        (TEXT.encode("utf-16")[:-3], "line 2: It starts as UTF-16, but is cut off"),
        (b"1" * (17 << 20), "line 1: It is over 16 MiB"),
    ],
    ids=["array", "gzip", "cut", "endless line"],
)
def test_a_file_that_is_not_json_lines_says_what_it_is(shell, content, says):
    shell.app(COPY)
    shell.write("in.jsonl", content)
    result = shell(RUN)
    assert result.status == 1
    assert says in result.message


def test_a_failing_handler_shows_its_line_and_its_own_traceback(shell):
    shell.app(TYPED)
    shell.write("in.jsonl", [{"id": "a", "n": 1}, {"id": "b", "n": 0}])
    result = shell(RUN)
    assert result.status == 1
    assert re.findall(r'File ".*/(.*)", line', result.err) == ["app.py"]
    assert "error: Step invert failed on in.jsonl, line 2, key 'b': ZeroDivisionError" in result.err


@pytest.mark.parametrize(
    ("flag", "status", "summary"),
    [("", 1, ""), ("--dead-letter dead", 0, "1 dead letter"), ("--on-error skip", 0, "1 skipped")],
)
def test_a_failure_behind_key_by_still_names_its_line(shell, flag, status, summary):
    shell.app("""
        rekeyed = topology.source("in").flat_map(lambda row: row["n"]).key_by(str, name="n", key=str, value=int)
        rekeyed.map(lambda n: 1 / n).sink("out")
    """)
    shell.write("in.jsonl", [{"id": 1, "n": [1, 2, 3, 4]}, {"id": 2, "n": [0]}, {"id": 3, "n": [5]}])
    result = shell(f"{RUN} {flag}")
    assert result.status == status
    assert result.err.count("in.jsonl, line 2") == 1
    assert summary in result.err


def test_every_dead_letter_is_shown_and_none_is_printed(shell):
    shell.app(TYPED)
    shell.write("in.jsonl", '{"id": "a", "n": 0}\nnonsense\n{"id": "a", "n": 0}\n{"id": "a", "n": 2}\n')
    result = shell(f"{RUN} --dead-letter dead")
    assert result.rows == [("out", "a", 0.5)]
    assert sorted(re.findall(r"Dead letter from in.jsonl, line (\d)", result.err)) == ["1", "2", "3"]


@pytest.mark.parametrize(
    ("kind", "field", "line", "key"),
    [
        ("str", "id", '{"id": 12345678901234567890123}', "12345678901234567890123"),
        ("str", "id", '{"id": 12.0}', "12"),
        ("str | None", "id", '{"id": null}', None),
        ("str", "user.id", '{"user": {"id": "a\\"b"}}', 'a"b'),
        ("str", "user.id", '{"user.id": 1, "user": {"id": 2}}', "1"),
        ("int", "id", '{"id": 7}', 7),
        ("Annotated[int, Long]", "id", '{"id": 7}', 7),
        ("bytes", "id", '{"id": "raw"}', "raw"),
    ],
)
def test_keys_take_the_sources_type(shell, kind, field, line, key):
    shell.app(f"""
        from typing import Annotated
        from asyncstreams.serdes import Long
        topology.source("in", key={kind}).records().map(lambda record: [record.key]).sink("out")
    """)
    ((_, printed, _),) = shell(f"run app:topology --input - --key {field}", line).rows
    assert printed == key


def test_a_null_line_is_a_tombstone(shell):
    shell.app("topology.source('in', value=int | None).sink('out', value=int | None)")
    assert shell("run app:topology --input -", "1\nnull\n").rows == [("out", None, 1), ("out", None, None)]


def test_the_last_windows_print_also_behind_key_by(shell):
    shell.app("""
        async def slow(row: dict) -> dict:
            await asyncio.sleep(0.02)
            return row
        rows = topology.source("in", timestamp=lambda row: row["at"]).map(slow)
        rows.window(Tumbling(10)).count(name="direct").final().map(lambda w: w.value).sink("direct")
        twice = rows.key_by(lambda row: "x", name="x", key=str)
        twice = twice.key_by(lambda row: "all", name="all", key=str, value=dict)
        twice.window(Tumbling(10)).count(name="all-n").final().map(lambda w: w.value).sink("rekeyed")
    """)
    shell.write("in.jsonl", [{"id": f"k{n % 2}", "at": n * 4000} for n in range(4)])
    rows = shell(RUN).rows
    assert sorted(row[1:] for row in rows if row[0] == "direct") == [("k0", 2), ("k1", 1), ("k1", 1)]
    assert [row[2] for row in rows if row[0] == "rekeyed"] == [3, 1]


@pytest.mark.parametrize("rekey", ["", ".key_by(lambda row: str(row['user']), name='user', key=str, value=dict)"])
def test_tables_are_whole_before_the_first_record_meets_them(shell, rekey):
    shell.app(f"""
        orders = topology.source("orders", timestamp=lambda row: row["at"]){rekey}
        lands = topology.global_table("lands")
        joined = orders.join(topology.table("users")).left_join(lands, on=lambda pair: str(pair[1]["land"]))
        joined.map(lambda pair: pair[1]["name"]).sink("out")
    """)
    shell.write("orders.jsonl", [{"user": 9999 - n, "at": 1000 + n} for n in range(3)])
    shell.write("users.jsonl", [{"id": n, "land": n} for n in range(10_000)])
    shell.write("l.jsonl", [{"id": n, "name": f"land {n}"} for n in range(10_000)])
    result = shell(
        "run app:topology --input orders.jsonl --input users.jsonl --input lands=l.jsonl --key id --key orders=user"
    )
    assert sorted(result.rows) == [("out", str(n), f"land {n}") for n in (9997, 9998, 9999)]


def test_files_with_timestamps_are_merged_by_time(shell):
    shell.app("""
        at = lambda row: row["at"]
        pairs = topology.source("orders", timestamp=at).join(topology.table("prices", timestamp=at))
        pairs.map(lambda pair: pair[0]["at"] - pair[1]["at"]).sink("age")
    """)
    shell.write("orders.jsonl", [{"id": 1, "at": 1 + 2 * n, "pad": "x" * 50} for n in range(5000)])
    shell.write("prices.jsonl", [{"id": 1, "at": 2 * n} for n in range(5000)])
    assert shell("run app:topology --input orders.jsonl --input prices.jsonl --key id").rows == [("age", "1", 1)] * 5000


def test_what_is_unclear_about_several_inputs_is_asked(shell):
    shell.app("topology.source('a').merge(topology.source('b')).join(topology.table('t')).sink('out')")
    shell.write("in.jsonl", [{"id": 1}])
    assert "--input TOPIC=in.jsonl" in shell(RUN).message
    assert "--key t=FIELD" in shell("run app:topology --input t=in.jsonl").message
    assert "No --input feeds t" in shell("run app:topology --input a=in.jsonl --key id").err


def test_a_pattern_takes_the_topics_that_match(shell):
    shell.app(
        "import re\ntopology.source(re.compile('logs-.*')).records().map(lambda record: record.topic).sink(str.upper)"
    )
    shell.write("logs-a.jsonl", [1])
    rows = shell("run app:topology --input logs-a.jsonl --input logs-b=-", "2").rows
    assert sorted(rows) == [("LOGS-A", None, "logs-a"), ("LOGS-B", None, "logs-b")]


def test_an_app_reads_what_it_writes_to_its_own_source(shell):
    shell.app("topology.source('in').filter(lambda row: row['n']).map(lambda row: {'n': row['n'] - 1}).sink('in')")
    shell.write("in.jsonl", [{"id": "a", "n": 3}])
    assert shell(RUN).rows == [("in", "a", {"n": n}) for n in (2, 1, 0)]


def test_stateful_results_equal_those_of_a_serial_run(shell):
    shell.app("""
        import zlib
        sums = Store("sums", int)
        async def fold(record, ctx):
            await asyncio.sleep(record.value["n"] % 3 / 1000)
            ctx.state(sums).set(total := zlib.crc32(f"{ctx.state(sums).get(0)}:{record.value['n']}".encode()))
            ctx.emit([record.value["n"], total])
        topology.source("in").process(fold, stores=[sums]).sink("out")
    """)
    inputs = [Input(n, f"k{n % 1500}") for n in range(12_000)]
    shell.write("in.jsonl", [{"id": record.key, "n": record.id} for record in inputs])
    outputs = [Output(*value) for _, _, value in shell(f"{RUN} --cache-bytes 100000 --buffer-records 500").rows]
    History(inputs, outputs=outputs).check(KeyOrder(repeats=False), NoLoss(), ExactlyOnce(), SerialResults())
    assert not (shell.folder / ".asyncstreams").exists()


def test_the_summary_comes_from_measured_calls(shell):
    shell.app("async def slow(_): await asyncio.sleep(0.1)\ntopology.source('in', order='none').for_each(slow)")
    together = shell("run app:topology --input -", range(500)).err
    assert float(re.search(r"Concurrency fitted ([\d.]+) s of calls", together)[1]) > 49
    assert "little for concurrency to gain" in shell("run app:topology --input - --concurrency 1", range(3)).err


def test_what_a_handler_sends_is_printed_and_read_back(shell):
    shell.app("""
        async def count_down(record, ctx):
            await ctx.send("tokens", f"at {record.value['n']}")
            if record.value["n"]:
                await ctx.send("in", {"n": record.value["n"] - 1})
        topology.source("in").process(count_down)
    """)
    shell.write("in.jsonl", [{"id": f"k{number}", "n": int(number % 1000 == 0)} for number in range(3000)])
    rows = shell(RUN).rows
    assert [row for row in rows if row[1] == "k2000"] == [
        ("tokens", "k2000", "at 1"),
        ("in", "k2000", {"n": 0}),
        ("tokens", "k2000", "at 0"),
    ]
    assert len(rows) == 3006


def test_a_bad_line_keeps_its_number_once_a_handler_has_sent_to_its_topic(shell):
    shell.app("""
        async def echo(record, ctx):
            if record.value["n"] == 1:
                await ctx.send("in", {"n": 3})
            await asyncio.sleep(0.05)
            1 / record.value["n"]
        topology.source("in").process(echo)
    """)
    shell.write("in.jsonl", [{"id": "a", "n": 1}, {"id": "b", "n": 0}])
    assert "failed on in.jsonl, line 2" in shell(RUN).err
