import random

import pytest

from benchmarks import arguments, feeds, report, tables
from benchmarks.calls.catalog import CALL_ROWS, CALL_TARGETS
from benchmarks.environments import copy_uncompiled
from benchmarks.errors import Failure
from benchmarks.events.catalog import EVENT_TARGETS, EVENTS
from benchmarks.events.probes import Answer, Ledger
from benchmarks.rates import cpu_per_record, measured_span, percentile
from benchmarks.results import Results, faults_in
from benchmarks.schedule import Options, interleave
from benchmarks.targets import COMPARISONS, TARGET_CASES, TARGETS, Target
from benchmarks.topics import Broker
from benchmarks.trials import Setup
from benchmarks.verify import Faults, Verifier
from benchmarks.workloads import CONTENDERS, WORKLOADS, Case, Input

CONDITIONS = {"machine": "m", "kafka": "k", "versions": {}, "seconds": 6}


def check(outputs, owed=(3, 3)):
    verifier = Verifier(sent=[3, 3])
    verifier.see(outputs)
    return verifier.faults(owed)


@pytest.mark.parametrize(
    ("first_key", "expected"),
    [
        ([0, 1, 2], Faults()),
        ([0, 2], Faults(lost=1)),
        ([0, 1], Faults(lost=1)),
        ([], Faults(lost=3)),
        ([0, 1, 1, 2], Faults(repeated=1)),
        ([0, 1, 2, 1, 2], Faults(repeated=2)),
        ([0, 2, 1], Faults(reordered=1)),
        ([1, 0, 0], Faults(lost=1, repeated=1, reordered=1)),
        ([0, 1, 2, 3], Faults(invented=1)),
    ],
)
def test_the_verifier_names_each_fault(first_key, expected):
    assert check([(1, 0), *((0, n) for n in first_key), (1, 1), (1, 2)]) == expected


def test_records_above_the_committed_offset_are_not_owed_but_may_leave_no_gap():
    assert check([(0, 0), (1, 0)], owed=(1, 0)) == Faults()
    assert check([(0, 0), (0, 2)], owed=(1, 0)) == Faults(lost=1)


def test_repeats_are_a_fault_except_after_a_crash():
    run = {"lost": 0, "repeated": 7, "reordered": 0, "invented": 0}
    assert faults_in(run, "steady", "floor") == "7 repeated"
    assert faults_in(run, "crash", "floor") == ""
    assert faults_in(run | {"lost": 1}, "crash", "floor") == "1 lost"


def test_a_slow_first_third_is_left_out():
    appended = [*range(0, 3000, 100), *range(3000, 9001)]
    assert measured_span(appended).rate == 1000


def test_bursts_are_counted_with_the_time_that_they_took():
    appended = [second * 1000 for second in range(5) for _ in range(500)]
    assert measured_span(appended).rate == 500


@pytest.mark.parametrize("stopped", [3010, 3099, 3150, 3550, 4001])
def test_bursts_are_timed_whole_wherever_the_run_stops(stopped):
    appended = [start + ms for start in range(0, 5000, 500) for ms in range(100) if start + ms <= stopped]
    assert measured_span(appended).rate == 200


@pytest.mark.parametrize("stopped", [8100, 9000, 11_900])
def test_batches_are_timed_whole_wherever_the_run_stops(stopped):
    starts = [0, 4000, 8000]
    appended = [start + ms for start in starts for ms in range(1, 1001) if start + ms <= stopped]
    assert measured_span(appended, starts).rate == 250


@pytest.mark.parametrize("appended", [[], [5], [5, 5, 5]])
def test_too_little_output_is_a_failure_and_not_a_rate(appended):
    with pytest.raises(Failure):
        measured_span(appended)


def test_cpu_is_taken_over_the_measured_span_alone():
    span = measured_span(range(3001))
    samples = [(0, 0.0), (500, 5.0), (1500, 5.5), (3500, 6.5)]
    assert cpu_per_record(samples, span) == pytest.approx(500)


def test_percentiles_go_by_rank():
    values = random.Random(0).sample(range(1, 201), 200)
    assert (percentile(values, 50), percentile(values, 99)) == (100, 198)


def test_a_later_benchmark_replaces_only_the_rows_that_it_runs(tmp_path):
    path = tmp_path / "results.json"
    first = Results(path)
    first.add("steady/floor", CONDITIONS, {"rate": 1})
    first.add("steady/quix", CONDITIONS, {"rate": 2})
    second = Results(path)
    for rate in (10, 90, 20):
        second.add("steady/floor", CONDITIONS, {"rate": rate})
    saved = Results(path)
    assert saved.values("rate", "steady", "floor") == [10, 90, 20]
    assert (saved.median("rate", "steady", "floor"), saved.median("rate", "steady", "quix")) == (20, 2)


@pytest.mark.parametrize(
    ("ours", "verdict"),
    [
        ({"rate": 90}, "met"),
        ({"rate": 80}, "**missed**, above the minimum"),
        ({"rate": 60}, "**missed**"),
        ("wrong output: 1 lost", "**failed**"),
    ],
)
def test_verdicts(ours, verdict):
    results = Results(None)
    results.add("steady/floor", CONDITIONS, {"rate": 100})
    results.add("steady/asyncstreams", CONDITIONS, ours)
    target = Target("", "rate", (("steady", "asyncstreams"),), (("steady", "floor"),), low=0.9, minimum=0.7)
    assert target.verdict(results) == verdict


def test_every_target_has_rows_that_the_benchmark_runs():
    for target in TARGETS + COMPARISONS:
        for rows in (target.rows, target.base):
            if isinstance(rows, tuple):
                assert all(name in CONTENDERS and name in WORKLOADS[load].contenders for load, name in rows), target


def test_the_report_replaces_its_blocks_and_shows_failures(tmp_path):
    page = tmp_path / "benchmarks.md"
    page.write_text("".join(f"Prose.\n<!-- {name} -->stale<!-- /{name} -->\n" for name in report.BLOCKS))
    results = Results(None)
    results.add("steady/asyncstreams", CONDITIONS, {"rate": 61_234})
    results.add("steady/faust", CONDITIONS, "exited with status 1")
    report.write(results, page)
    text = page.read_text(encoding="utf-8")
    assert "stale" not in text
    assert text.count("Prose.") == len(report.BLOCKS)
    assert "61,200" in text and "exited with status 1" in text
    assert "61,200" in page.with_suffix(".svg").read_text(encoding="utf-8")


def test_a_summed_base_needs_all_of_its_rows():
    typical = next(target for target in TARGETS if target.summed)
    results = Results(None)
    results.add("typical/asyncstreams", CONDITIONS, {"cpu_us": 36})
    results.add("steady/asyncstreams", CONDITIONS, {"cpu_us": 10})
    assert typical.verdict(results) == "not measured"
    results.add("count/asyncstreams", CONDITIONS, {"cpu_us": 20})
    assert (typical.measure(results), typical.verdict(results)) == (1.2, "met")


def test_a_verdict_says_when_its_rows_come_from_separate_benchmarks(tmp_path):
    path = tmp_path / "results.json"
    Results(path).add("steady/confluent", CONDITIONS, {"rate": 100})
    later = Results(path)
    later.add("steady/asyncstreams", CONDITIONS, {"rate": 110})
    assert TARGETS[0].verdict(later) == "met, across separate benchmarks"
    later.add("steady/confluent", CONDITIONS, {"rate": 100})
    assert TARGETS[0].verdict(later) == "met"


def test_rounds_take_the_workloads_in_turn_and_rotate_the_contenders():
    cases = arguments.parse(["--workloads", "tail,flaky,crash", "--targets"]).cases
    heats = interleave(cases, Options(Setup(4), repeats=2))
    assert [[str(case) for case in heat] for heat in heats] == [
        ["flaky/asyncstreams"],
        ["tail/asyncstreams", "tail/confluent"],
        ["crash/asyncstreams"],
        ["flaky/asyncstreams"],
        ["tail/confluent", "tail/asyncstreams"],
    ]


def test_the_targets_option_chooses_all_that_targets_need_and_no_more():
    assert set(arguments.parse(["--targets"]).cases) == TARGET_CASES
    assert Case("steady", "faust") in set(arguments.parse([]).cases) - TARGET_CASES


def test_the_uncompiled_copy_has_no_extension_modules(tmp_path):
    core = tmp_path / "built" / "asyncstreams" / "_core"
    core.mkdir(parents=True)
    for file in (core / "lanes.py", core / "lanes.cpython-312-x86_64-linux-gnu.so", core.parent.parent / "a__mypyc.so"):
        file.touch()
    copy_uncompiled(tmp_path / "built", tmp_path / "copy")
    assert [file.name for file in (tmp_path / "copy").rglob("*.*")] == ["lanes.py"]


@pytest.mark.kafka
def test_a_kept_input_is_used_again_only_while_the_topic_matches(kafka, tmp_path, monkeypatch):
    broker, shape = Broker(kafka), Input(keys=5, partitions=2)
    monkeypatch.setattr(feeds, "CACHE", tmp_path)
    monkeypatch.setattr(feeds, "KEPT_PREFIX", broker.prefix)
    first, second, third = (feeds.KeptFeed(broker, shape) for _ in range(3))
    assert first.fill(40)
    assert not second.fill(30)
    assert (second.records, second.sent) == (40, first.sent)
    broker.producer.produce(first.topic, b"a stranger's record")
    broker.producer.flush()
    assert third.fill(30)
    assert broker.length(third.topic, 2) == sum(third.sent) == 30
    feeds.delete_kept(broker)


def test_the_longest_wait_is_of_the_probes_that_an_event_held_up():
    ledger = Ledger(1)
    for sent, answered in [(0, 9), (9, 14), (12, 14), (21, 40)]:
        n = ledger.send(0, sent)
        ledger.receive(0, Answer(n, n, worker=0), answered)
    ledger.receive(0, Answer(1, 1, worker=1), 50)  # A repeat is not waited for.
    assert ledger.longest_wait(10, 20) == 5
    assert ledger.longest_wait(10, 20, since=10) == 4


def test_an_event_is_over_only_when_every_partition_has_answered_without_a_gap():
    ledger = Ledger(2)
    for partition, sent in [(0, 1), (1, 1), (0, 3), (1, 3)]:
        ledger.send(partition, sent)
    for partition, n in [(0, 0), (0, 1), (1, 1)]:
        ledger.receive(partition, Answer(n, n, worker=0), 4)
    assert not ledger.answered_through(2)
    ledger.receive(1, Answer(0, 0, worker=0), 5)
    assert ledger.answered_through(2)
    assert not ledger.answered_through(3)


def test_an_answer_from_lost_or_doubled_state_is_noticed():
    ledger = Ledger(1)
    for seen in (0, 0, 3):
        ledger.receive(0, Answer(ledger.send(0, 0), seen, worker=0), 1)
    assert (ledger.undercounted, ledger.overcounted) == (1, 1)


def test_every_event_has_a_target_and_a_name_of_its_own():
    assert {event for target in EVENT_TARGETS for event, _ in target.rows} == EVENTS.keys()
    assert not EVENTS.keys() & WORKLOADS.keys()


def test_the_table_of_events_says_when_there_was_no_standby():
    results = Results(None)
    results.add("stop/asyncstreams", CONDITIONS, {"pause_s": 2.3, "standbys": 0})
    results.add("stop/kafka-streams", CONDITIONS, {"pause_s": 0.4, "standbys": 1})
    row = next(line for line in tables.events(results).splitlines() if "stops" in line)
    assert [cell.strip() for cell in row.split("|")[2:-1]] == ["2.3 s, no standby", "0.4 s"]


def test_every_row_of_calls_has_a_target_and_a_name_of_its_own():
    assert {name for target in CALL_TARGETS for name, _ in target.compared} == CALL_ROWS.keys()
    assert not CALL_ROWS.keys() & (WORKLOADS.keys() | EVENTS.keys())
