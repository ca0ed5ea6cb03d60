"""What each command does. Each returns whether it ended well."""

import resource
import signal
import sys
import tempfile
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager

from benchmarks import environments, feeds, report, tables
from benchmarks.arguments import parse
from benchmarks.calls.catalog import CALL_ROWS, CALL_TARGETS
from benchmarks.calls.rig import Rig, measure
from benchmarks.environments import REPOSITORY, Environment, find_python
from benchmarks.errors import Failure
from benchmarks.events.catalog import EVENT_TARGETS
from benchmarks.events.playing import Player
from benchmarks.profiler import PY_SPY
from benchmarks.results import LATEST, Results
from benchmarks.schedule import Options, Schedule, build_all
from benchmarks.targets import COMPARISONS, TARGETS
from benchmarks.topics import Broker
from benchmarks.trials import Setup
from benchmarks.workloads import CONTENDERS, OURS, Case
from tests.support.kafka import Cluster, missing_tool

OPEN_FILES = 8192  # A thousand HTTP calls need more sockets than many systems allow by default.


@contextmanager
def kafka(brokers: str | None) -> Iterator[Broker]:
    if brokers:
        yield Broker(brokers)
        return
    if tool := missing_tool():
        raise Failure(f"a private Kafka node needs {tool}", "Install it, or name a broker with --brokers.")
    settings = {"log.segment.delete.delay.ms": 0}
    with tempfile.TemporaryDirectory(prefix="benchmark-") as home, Cluster(home, 1, settings, full_jit=True) as cluster:
        yield Broker(cluster.brokers, f"{cluster.version}, one node on the same machine")


def environments_of(cases: list[Case]) -> list[str]:
    return [CONTENDERS[case.contender].environment for case in cases]


def announce(ours: Environment | Failure | None) -> None:
    if isinstance(ours, Environment):
        print(f"{OURS} {ours.versions[OURS]}, on Python {ours.versions['python']}", flush=True)


def run(arguments: Namespace) -> bool:
    cases, smoke = arguments.cases, arguments.smoke
    built = build_all(environments_of(cases), find_python(arguments.python))
    announce(built.get(OURS))
    usual_seconds = 4 if arguments.targets else 8
    options = Options(
        Setup(arguments.seconds or (2 if smoke else usual_seconds)),
        repeats=arguments.repeats or (1 if smoke else 3),
        other_repeats=arguments.other_repeats,
        minutes=arguments.minutes,
        smoke=smoke,
        warm_up=not smoke,
        keep_inputs=arguments.keep_inputs,
    )
    results = Results(arguments.results or (None if smoke else LATEST))
    with kafka(arguments.brokers) as broker:
        all_well = Schedule(broker, built, options).run(cases, results)
    affected = [
        target
        for target in (TARGETS if arguments.targets else TARGETS + COMPARISONS)
        if any(Case(*row) in cases for row in target.compared)
    ]
    print(f"\n{tables.headline(results)}\n\n{tables.verdicts(affected, results)}")
    return all_well


def tune(arguments: Namespace) -> bool:
    names = set(environments_of(arguments.cases))
    built: dict[str, Environment | Failure] = {}
    if OURS in names and not arguments.installed:
        built[OURS] = environments.in_place()
    if unbuilt := names - built.keys():
        built.update(build_all(unbuilt, find_python(arguments.python)))
    if arguments.profile in ("python", "native"):
        environments.build(PY_SPY, find_python(arguments.python))
    announce(built.get(OURS))
    options = Options(Setup(arguments.seconds, arguments.profile, arguments.batch), keep_inputs=True)
    return Schedule(Broker(arguments.brokers), built, options).run(arguments.cases, Results(None))


def events(arguments: Namespace) -> bool:
    built = build_all(environments_of(arguments.cases), find_python(arguments.python))
    announce(built.get(OURS))
    results = Results(arguments.results or (None if arguments.smoke else LATEST))
    with kafka(arguments.brokers) as broker:
        player = Player(broker, built, arguments.standby_replicas, arguments.smoke)
        all_well = player.run(arguments.cases * arguments.repeats, results)
    print(f"\n{tables.events(results)}\n\n{tables.verdicts(EVENT_TARGETS, results)}")
    return all_well


def calls(arguments: Namespace) -> bool:
    environment = environments.in_place()
    announce(environment)
    results = Results(arguments.results or (None if arguments.smoke else LATEST))
    with kafka(arguments.brokers) as broker:
        outcomes = [
            measure(name, CALL_ROWS[name], Rig(broker, environment, arguments.smoke), results)
            for name in arguments.rows * arguments.repeats
        ]
    print(f"\n{tables.verdicts(CALL_TARGETS, results)}")
    return all(outcomes)


def prepare(arguments: Namespace) -> bool:
    built = build_all([*environments_of(arguments.cases), PY_SPY], find_python(arguments.python))
    for name, outcome in built.items():
        print(f"{name}: {outcome}\n{outcome.detail}" if isinstance(outcome, Failure) else f"{name}: ready")
    announce(built.get(OURS))
    if arguments.brokers:
        Schedule(Broker(arguments.brokers), built, Options(Setup(8), keep_inputs=True)).load(arguments.cases)
        print("inputs: ready")
    return not any(isinstance(outcome, Failure) for outcome in built.values())


def clean(arguments: Namespace) -> bool:
    feeds.delete_kept(Broker(arguments.brokers))
    return True


def write_report(arguments: Namespace) -> bool:
    results = Results(arguments.results or LATEST)
    report.write(results, REPOSITORY / "docs" / "benchmarks.md")
    print(tables.verdicts([*TARGETS, *COMPARISONS, *EVENT_TARGETS, *CALL_TARGETS], results))
    return True


COMMANDS = {
    "run": run,
    "tune": tune,
    "events": events,
    "calls": calls,
    "prepare": prepare,
    "clean": clean,
    "report": write_report,
}


def main() -> int:
    arguments = parse(sys.argv[1:])
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that workers, topics and the node are cleaned up.
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < OPEN_FILES:
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(OPEN_FILES, hard) if hard > 0 else OPEN_FILES, hard))
    try:
        return 0 if COMMANDS[arguments.command](arguments) else 1
    except Failure as failure:
        print(f"benchmarks: {failure}. {failure.detail}", file=sys.stderr)
    except KeyboardInterrupt:
        print("benchmarks: interrupted.", file=sys.stderr)
    return 1


if __name__ == "__main__":
    sys.exit(main())
