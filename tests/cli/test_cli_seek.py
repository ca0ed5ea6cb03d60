"""`seek` on real Kafka. Each test runs the app afterwards, to see what the new commits mean to it."""

import signal
import time

import pytest
from confluent_kafka import KafkaException

from asyncstreams._cli.times import iso
from asyncstreams._formats import progress
from tests.support.outsider import eventually

BASE = (int(time.time()) // 3600 - 2) * 3_600_000

STUCK = """
    async def call(n: int) -> int:
        while n % EVERY == 2 and os.path.exists("stuck"):
            await asyncio.sleep(60)
        return n
    topology.source("@-in", value=int, OPTIONS).map(call).sink("@-out")
"""
WINDOWS = """
    def same(n: int) -> str:
        return "all"
    async def call(n: int) -> int:
        while os.path.exists("stuck"):
            await asyncio.sleep(60)
        return n
    keyed = topology.source("@-in", value=int).key_by(same, name="same").map(call)
    keyed.window(Tumbling(10)).count(name="n").final().map(lambda window: window.value).sink("@-out")
"""
GROUPS = """
    async def call(n: int | None) -> None:
        while os.path.exists("stuck"):
            await asyncio.sleep(60)
    groups = topology.table("@-in", value=int).group_by(lambda n: "all", name="all", key=str)
    groups.count(name="n").changes().for_each(call).sink("@-out")
"""


def run_stuck_until(operator, condition):
    operator.shell.write("stuck", "")
    process = operator.shell.start(operator.line("run --shutdown-timeout 0"))
    eventually(condition)
    assert "is running, with 1 worker" in operator("seek --to end --yes").message
    process.send_signal(signal.SIGTERM)
    assert process.wait(30) == 0
    (operator.shell.folder / "stuck").unlink()


def summary(operator, topic="@-in"):
    metadata = operator.outsider.metadata(operator.group, topic.replace("@", operator.group))
    return progress.decode_summary(metadata) or progress.Summary(0, 0, 0, 0, False, b"")


def test_seek_shows_its_plan_and_moves_only_when_told_to(operator, outsider, unique):
    operator.app("topology.source('@-in', value=int).sink('@-out')")
    outsider.create(f"{unique}-in", 2)
    for partition in (0, 1):
        operator.write("@-in", [("k", str(10 * partition + n), BASE + n) for n in range(4)], partition)
    line = f"seek --to {iso(BASE + 3)}"
    unanswered = operator(line)
    assert "Nothing was moved, since nobody answered" in unanswered.message
    assert "6 offsets will never run" in unanswered.err
    assert outsider.committed(unique, f"{unique}-in") == [None, None]
    assert operator.rows(line, "from", "to", "skipped", stdin="y\n") == [(None, 3, 3)] * 2
    operator.run()
    assert sorted(int(each.value()) for each in outsider.read(f"{unique}-out")) == [3, 13]


@pytest.mark.slow
def test_seek_refuses_a_target_that_makes_no_sense(operator, outsider, unique):
    operator.app("topology.source('@-in', value=int).sink('@-out')")
    outsider.create(f"{unique}-in", 2)
    for flags, problem in [
        ("--offset 0", "belongs to one partition"),
        ("--offset 1 --partition 0", "must be from 0 to 0"),
        ("--to end --partition 2", "has no partition 2"),
        ("--to end --topic @-out", "no source or table"),
        ("--to 2999-01-01", "still to come"),
    ]:
        assert problem in operator(f"seek {flags} --yes").message
    assert operator.rows("seek --to end --dry-run", "to") == [0, 0]
    assert outsider.committed(unique, f"{unique}-in") == [None, None]


@pytest.mark.slow
@pytest.mark.parametrize("guarantee", ["at_least_once", "exactly_once"])
@pytest.mark.parametrize(
    ("flags", "plan", "then"),
    [
        ("--offset 3", (1, 0, 4), [7]),
        ("--offset 3 --rerun", (1, 4, 0), [3, 4, 5, 6, 7]),
        ("--offset 1", (0, 5, 0), None),
    ],
)
def test_what_had_finished_beyond_the_offset(operator, guarantee, flags, plan, then):
    operator.app(STUCK.replace("EVERY", "5").replace("OPTIONS", ""), guarantee=guarantee)
    operator.rows("create")
    operator.write("@-in", [(f"k{n}", str(n), BASE) for n in range(8)])
    run_stuck_until(operator, lambda: (summary(operator).position, summary(operator).unfinished) == (8, 2))
    assert operator.rows(f"seek {flags} --yes", "skipped", "repeated", "kept_finished") == [plan]
    operator.run()
    assert sorted(operator.rows("tail", "value")[6:]) == (then or [1, 2, 3, 4, 5, 6, 7])


@pytest.mark.slow
def test_progress_that_outgrows_a_commit_survives_a_seek(operator):
    code = STUCK.replace("n % EVERY == 2", "n < 0").replace("OPTIONS", "")
    operator.app(code, guarantee="exactly_once", concurrency=30_000)
    operator.rows("create")
    numbers = [-n if n == 1 or hash((n, 7, n)) % 3 == 0 else n for n in range(1, 40_001)]
    operator.write("@-in", [(str(n), str(n), BASE) for n in numbers])
    stuck = sum(n < 0 for n in numbers)
    run_stuck_until(operator, lambda: (summary(operator).position, summary(operator).unfinished) == (40_000, stuck))
    operator.rows("seek --offset 1 --yes")
    assert isinstance(summary(operator).detail, progress.Spill)
    operator.run()
    assert sorted(operator.rows("tail", "value")) == sorted(numbers[1:])


@pytest.mark.slow
@pytest.mark.parametrize("choice", ["keep", "drop"])
def test_parked_records_need_a_choice(operator, choice):
    operator.app(STUCK.replace("EVERY", "1000").replace("OPTIONS", "overflow='park'"), buffer_records=20)
    operator.rows("create")
    operator.write("@-in", [("k", str(n), BASE) for n in range(2, 100)])
    run_stuck_until(operator, lambda: summary(operator).position == 98 and summary(operator).parked)
    parked = summary(operator).parked
    refused = operator("seek --to end --yes")
    assert "--waiting keep or --waiting drop" in refused.message
    assert f"[0]: {parked} records." in refused.err
    operator.rows(f"seek --to end --waiting {choice} --yes")
    operator.write("@-in", [("k", "100", BASE)])
    operator.run()
    assert operator.rows("tail", "value") == list(range(100 - parked * (choice == "keep"), 101))


@pytest.mark.slow
def test_event_time_goes_back_behind_a_repartition_too(operator):
    operator.app(WINDOWS)
    operator.rows("create --partitions 2")
    operator.write("@-in", [(f"k{n}", str(n), BASE + 1000 * n) for n in range(35)])
    operator.run()
    assert operator.rows("tail", "value") == [10, 10, 10]
    result = operator(f"seek --to {iso(BASE + 14_000)} --yes")
    assert "What is in n stays, and will count the repeated records twice" in result.err
    operator.run()
    assert operator.rows("tail", "value") == [10, 10, 10, 6, 10]
    assert [window["value"] for window in operator.rows("get --key all", "value")[0]] == [10]


@pytest.mark.slow
def test_records_between_stages_cannot_be_kept_when_time_goes_back(operator):
    operator.app(WINDOWS)
    operator.rows("create")
    operator.write("@-in", [(f"k{n}", str(n), BASE + 1000 * n) for n in range(25)])
    run_stuck_until(operator, lambda: summary(operator).offset == 25)
    assert "repartition[0]: 25 records." in operator("seek --to start --dry-run").err
    assert "cannot be kept" in operator("seek --to start --waiting keep --yes").message
    operator.rows("seek --to start --waiting drop --yes")
    operator.run()
    assert operator.rows("tail", "value") == [10, 10]


@pytest.mark.slow
def test_a_plan_that_is_out_of_date_is_not_carried_out(operator, outsider, shell, unique):
    operator.app("topology.source('@-in', value=int).sink('@-out')")
    operator.rows("create")
    operator.write("@-in", [("k", "1", BASE)] * 3)
    process = shell.start(operator.line("seek --offset 1"))
    shell.wait_for("Go on?")
    operator.run()
    process.communicate(b"y\n")
    assert "has made progress since the plan was shown" in shell.read("log")
    assert outsider.committed(unique, f"{unique}-in") == [3]


@pytest.mark.slow
def test_the_plan_says_where_the_partitions_without_an_offset_will_start(operator, outsider, unique):
    operator.app("topology.source('@-in', value=int).sink('@-out')", offset_reset="latest")
    outsider.create(f"{unique}-in", 2)
    operator.write("@-in", [("k", "7", BASE)], partition=1)
    assert f"whatever offset_reset says: {unique}-in[1]." in operator("seek --to end --partition 0 --yes").err
    operator.run()
    assert operator.rows("tail", "value") == [7]


@pytest.mark.slow
def test_a_frozen_worker_cannot_undo_a_seek(operator, outsider, unique):
    operator.app("topology.source('@-in', value=int).sink('@-out')", guarantee="exactly_once")
    operator.rows("create --partitions 2")
    operator.write("@-in", [("k", str(n), BASE) for n in range(3)], partition=1)
    frozen = outsider.producer(transactional_id=f"{unique}.{unique}-in.1")
    frozen.init_transactions()
    frozen.begin_transaction()
    frozen.produce(f"{unique}-out", "0")
    frozen.flush()
    operator.rows("seek --offset 2 --partition 1 --yes")
    with pytest.raises(KafkaException):
        frozen.commit_transaction(10)
    operator.run()
    assert operator.rows("tail", "value") == [2]


@pytest.mark.slow
def test_seek_frees_an_app_whose_log_has_lost_its_end(operator, outsider, unique):
    operator.app("topology.source('@-in', value=int).sink('@-out')")
    operator.rows("create")
    operator.write("@-in", [("k", "1", BASE)] * 3)
    operator.run()
    outsider.commit(unique, f"{unique}-in", 9, progress.encode(progress.Progress(9), b"", summary(operator).topic_mark))
    assert operator.rows("seek --to end --yes", "from", "to", "skipped", "repeated") == [(9, 3, 0, 0)]
    operator.write("@-in", [("k", "2", BASE)])
    operator.run()
    assert operator.rows("tail", "value") == [1, 1, 1, 2]


@pytest.mark.slow
def test_seek_refuses_to_change_which_record_a_skip_would_take(operator, outsider, unique):
    operator.app("topology.source('@-in', value=int).sink('@-out')")
    outsider.create(f"{unique}-in", 1)
    operator.write("@-in", [("k", str(n), BASE + n) for n in range(2)], 0)
    assert "No worker has come to the record yet" in operator("control skip --key k").err
    assert "unskip --key k" in operator("seek --offset 1 --yes").message
    assert "Done" in operator("control unskip --key k").err
    assert operator.rows("seek --offset 1 --yes", "to") == [1]
    operator.run()
    assert [int(each.value()) for each in outsider.read(f"{unique}-out")] == [1]


@pytest.mark.slow
def test_the_changes_of_a_table_are_never_dropped(operator):
    operator.app(GROUPS)
    operator.rows("create")
    operator.write("@-in", [(f"k{n}", str(n), BASE) for n in range(3)])
    run_stuck_until(operator, lambda: summary(operator).offset == 3)
    assert "would stay wrong" in operator("seek --topic @-in --to start --waiting drop --yes").message
    operator.rows("seek --topic @-in --to start --waiting keep --yes")
    operator.run()
    assert operator.rows("tail", "value") == [1, 2, 3, 3, 3, 3]
