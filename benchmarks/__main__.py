"""Measures asyncstreams beside its peers on real Kafka. docs/benchmarks.md explains the method."""

import argparse
import math
import os
import resource
import signal
import sys
import tempfile
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from fnmatch import fnmatchcase
from pathlib import Path

from benchmarks import report, tables
from benchmarks.environments import REPOSITORY, find_python
from benchmarks.errors import Failure
from benchmarks.results import LATEST, Results
from benchmarks.schedule import Options, Schedule, build_all
from benchmarks.topics import Broker
from benchmarks.trials import Case
from benchmarks.workloads import CONTENDERS, HEADLINE, OURS, WORKLOADS
from tests.support.kafka import Cluster, missing_tool

OPEN_FILES = 8192  # A thousand HTTP calls need more sockets than many systems allow by default.


def names_among(known: Collection[str], groups: dict[str, Collection[str]]) -> Callable[[str], set[str]]:
    def parse(text: str) -> set[str]:
        chosen: set[str] = set()
        for pattern in text.split(","):
            if not (found := groups.get(pattern) or [name for name in known if fnmatchcase(name, pattern)]):
                raise argparse.ArgumentTypeError(f"{pattern!r} matches none of {', '.join([*groups, *known])}")
            chosen.update(found)
        return chosen

    return parse


def above_zero(kind: type[float]) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not 0 < kind(text) < math.inf:
            raise argparse.ArgumentTypeError(f"must be above 0, not {text}")
        return kind(text)

    return number


def make_parser() -> argparse.ArgumentParser:
    ours = [name for name, contender in CONTENDERS.items() if contender.environment == OURS]
    workloads = names_among(WORKLOADS, {"headline": HEADLINE, "rest": WORKLOADS.keys() - set(HEADLINE)})
    contenders = names_among(CONTENDERS, {"ours": ours, "peers": CONTENDERS.keys() - set(ours)})
    epilog = f"Workloads: headline, rest, {', '.join(WORKLOADS)}. Contenders: ours, peers, {', '.join(CONTENDERS)}."
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__, epilog=epilog)
    add = parser.add_argument
    add("action", nargs="?", default="run", choices=("run", "build", "report"), help="run, by default")
    add("--workloads", type=workloads, default="*", metavar="NAMES", help="names or patterns, with commas between them")
    add("--contenders", type=contenders, default="*", metavar="NAMES", help="likewise")
    add("--seconds", type=above_zero(float), help="the length of a run (8)")
    add("--repeats", type=above_zero(int), help="runs of asyncstreams and of what it is closely compared with (3)")
    add("--other-repeats", type=above_zero(int), default=1, metavar="REPEATS", help="runs of the other rows (1)")
    add("--brokers", help="an existing Kafka on this machine, in place of a private node")
    add("--python", default=os.environ.get("BENCH_PYTHON"), help="the interpreter for all contenders (BENCH_PYTHON)")
    add("--results", type=Path, metavar="FILE", help="where figures are kept (benchmarks/results.json)")
    add("--profile", action="store_true", help="run asyncstreams once under py-spy; saves no figures")
    add("--smoke", action="store_true", help="one 2 s run each and small state, to see that it works; saves no figures")
    return parser


def chosen_cases(arguments: argparse.Namespace) -> list[Case]:
    return [
        Case(name, contender)
        for name, workload in WORKLOADS.items()
        for contender in workload.contenders
        if name in arguments.workloads and contender in arguments.contenders
        if not arguments.profile or CONTENDERS[contender].environment == OURS
    ]


@contextmanager
def kafka(brokers: str | None) -> Iterator[tuple[Broker, str]]:
    """The broker, and a description of it for the results."""
    if brokers:
        yield Broker(brokers), "an existing broker"
        return
    if tool := missing_tool():
        raise Failure(f"a private Kafka node needs {tool}", "Install it, or name a broker with --brokers.")
    settings = {"log.segment.delete.delay.ms": 0}
    with tempfile.TemporaryDirectory(prefix="benchmark-") as home, Cluster(home, 1, settings, full_jit=True) as cluster:
        yield Broker(cluster.brokers), f"{cluster.version}, one node on the same machine"


def run(arguments: argparse.Namespace, cases: list[Case]) -> bool:
    built = build_all(cases, find_python(arguments.python))
    if arguments.action == "build":
        for name, outcome in built.items():
            print(f"{name}: {outcome}\n{outcome.detail}" if isinstance(outcome, Failure) else f"{name}: ready")
        return not any(isinstance(outcome, Failure) for outcome in built.values())
    trying = arguments.smoke or arguments.profile
    seconds = arguments.seconds or (2 if arguments.smoke else 8)
    repeats = arguments.repeats or (1 if trying else 3)
    options = Options(seconds, repeats, arguments.other_repeats, arguments.smoke, arguments.profile)
    results = Results(arguments.results or (None if trying else LATEST))
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < OPEN_FILES:
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(OPEN_FILES, hard) if hard > 0 else OPEN_FILES, hard))
    with kafka(arguments.brokers) as (broker, description):
        all_well = Schedule(broker, description, built, options).run(cases, results)
    if not arguments.profile:
        print(f"\n{tables.headline(results)}\n\n{tables.targets(results, only_measured=True)}")
    return all_well


def main() -> int:
    parser = make_parser()
    arguments = parser.parse_args()
    if not (cases := chosen_cases(arguments)):
        parser.error("none of those contenders runs any of those workloads")
    if (
        arguments.results
        and not (arguments.results if arguments.action == "report" else arguments.results.parent).exists()
    ):
        parser.error(f"--results: cannot find {arguments.results}")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that workers, topics and the node are cleaned up.
    try:
        if arguments.action == "report":
            results = Results(arguments.results or LATEST)
            report.write(results, REPOSITORY / "docs" / "benchmarks.md")
            print(tables.targets(results))
            return 0
        return 0 if run(arguments, cases) else 1
    except Failure as failure:
        print(f"benchmarks: {failure}. {failure.detail}", file=sys.stderr)
    except KeyboardInterrupt:
        print("benchmarks: interrupted.", file=sys.stderr)
    return 1


if __name__ == "__main__":
    sys.exit(main())
