"""The command line."""

import argparse
import math
import os
from collections.abc import Callable, Collection, Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from benchmarks.calls.catalog import CALL_ROWS
from benchmarks.events.catalog import ENTRANTS, EVENTS, PEERS
from benchmarks.profiler import PROFILERS
from benchmarks.targets import TARGET_CASES
from benchmarks.workloads import CONTENDERS, HEADLINE, OURS, WORKLOADS, Case

DESCRIPTION = "Measures asyncstreams beside its peers on real Kafka. docs/benchmarking.md explains the method."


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


def parse(words: Sequence[str]) -> argparse.Namespace:
    """The command is `run` unless another is named. Those that take workloads or events get `cases`."""
    parser = argparse.ArgumentParser("python -m benchmarks", description=DESCRIPTION)
    commands = parser.add_subparsers(dest="command", required=True)
    _add_run(commands.add_parser("run", help="measure, and save the figures (the default)"))
    _add_tune(commands.add_parser("tune", help="one short run of this checkout as it is; saves no figures"))
    _add_events(commands.add_parser("events", help="measure the pauses of joins, stops, crashes and a bad network"))
    _add_calls(commands.add_parser("calls", help="measure the features for paid calls, on this checkout as it is"))
    _add_prepare(commands.add_parser("prepare", help="build the environments, and write the inputs to a broker"))
    _add_brokers(commands.add_parser("clean", help="delete the inputs that were kept on a broker"), required=True)
    _add_results(commands.add_parser("report", help="rewrite the tables and the chart of docs/benchmarks.md"))
    if not words or (words[0].startswith("-") and words[0] not in ("-h", "--help")):
        words = ["run", *words]
    arguments = parser.parse_args(words)
    if "contenders" in arguments:
        arguments.cases = _chosen_events(arguments) if "events" in arguments else _chosen_cases(arguments)
        if not arguments.cases:
            parser.error("none of those contenders runs any of those workloads or events")
    if arguments.command == "calls":
        arguments.rows = [name for name in CALL_ROWS if not arguments.rows or name in set().union(*arguments.rows)]
    if results := getattr(arguments, "results", None):
        needed = results if arguments.command == "report" else results.parent
        if not needed.exists():
            parser.error(f"--results: cannot find {needed}")
    if arguments.command == "run" and arguments.keep_inputs and not arguments.brokers:
        parser.error("--keep-inputs needs --brokers, since a private node is deleted")
    return arguments


def _chosen_cases(arguments: argparse.Namespace) -> list[Case]:
    cases = [Case(name, contender) for name, workload in WORKLOADS.items() for contender in workload.contenders]
    chosen = [case for case in cases if case.workload in arguments.workloads and case.contender in arguments.contenders]
    return [case for case in chosen if case in TARGET_CASES] if arguments.targets else chosen


def _chosen_events(arguments: argparse.Namespace) -> list[Case]:
    cases = [Case(name, contender) for name, event in EVENTS.items() for contender in event.contenders]
    return [case for case in cases if case.workload in arguments.events and case.contender in arguments.contenders]


def _add_run(parser: argparse.ArgumentParser) -> None:
    _add_choice(parser)
    _add_brokers(parser)
    _add_results(parser)
    add = parser.add_argument
    add("--seconds", type=above_zero(float), help="the length of a run (8, and 4 with --targets)")
    add("--repeats", type=above_zero(int), help="runs of the first table's rates that a target needs (3)")
    add("--other-repeats", type=above_zero(int), default=1, metavar="REPEATS", help="runs of the other rows (1)")
    add("--minutes", type=above_zero(float), default=math.inf, help="leave out the repeats that would end later")
    add("--keep-inputs", action="store_true", help="use the inputs that are on --brokers, and leave them there")
    add("--smoke", action="store_true", help="one 2 s run each and small state, to see that it works; saves no figures")


def _add_tune(parser: argparse.ArgumentParser) -> None:
    profilers = "; ".join(f"{name} is {about}" for name, about in PROFILERS.items())
    add = parser.add_argument
    add("workloads", type=_workloads(), metavar="WORKLOADS", help="a name, or several with commas between them")
    add("--contenders", type=_contenders(), default=OURS, metavar="NAMES", help=f"in place of {OURS}")
    add("--seconds", type=above_zero(float), default=3, help="the length of the run (3)")
    add("--profile", choices=PROFILERS, help=profilers)
    add("--batch", type=above_zero(int), metavar="RECORDS", help="try a batched contender at this size")
    add("--installed", action="store_true", help="build this checkout for the peers' interpreter, as `run` does")
    _add_brokers(parser, required=True)
    _add_python(parser)
    parser.set_defaults(targets=False)


def _add_events(parser: argparse.ArgumentParser) -> None:
    parser.epilog = f"Events: {', '.join(EVENTS)}. Contenders: peers, {', '.join(ENTRANTS)}."
    entrants = names_among(ENTRANTS, {"peers": PEERS})
    add = parser.add_argument
    add("--events", type=names_among(EVENTS, {}), default="*", metavar="NAMES", help="with commas between them")
    add("--contenders", type=entrants, default=f"{OURS},peers", metavar="NAMES", help="likewise (%(default)s)")
    add("--standby-replicas", type=int, choices=(0, 1), default=1, help="for stop and kill, which have two workers (1)")
    add("--repeats", type=above_zero(int), default=1, help="runs of each row (1)")
    add("--smoke", action="store_true", help="little state and few partitions, to see that it works; saves no figures")
    _add_brokers(parser)
    _add_python(parser)
    _add_results(parser)


def _add_calls(parser: argparse.ArgumentParser) -> None:
    parser.epilog = f"Rows: {', '.join(CALL_ROWS)}."
    add = parser.add_argument
    add("rows", type=names_among(CALL_ROWS, {}), nargs="*", metavar="ROW", help="names or patterns (all)")
    add("--repeats", type=above_zero(int), default=1, help="runs of each row (1)")
    add("--smoke", action="store_true", help="small runs, to see that it works; saves no figures")
    _add_brokers(parser)
    _add_results(parser)


def _add_prepare(parser: argparse.ArgumentParser) -> None:
    _add_choice(parser)
    parser.add_argument("--brokers", help="a Kafka on this machine, to keep the inputs for `run --keep-inputs`")


def _add_choice(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        f"Workloads: headline, rest, {', '.join(WORKLOADS)}. Contenders: ours, peers, {', '.join(CONTENDERS)}."
    )
    add = parser.add_argument
    add("--workloads", type=_workloads(), default="*", metavar="NAMES", help="names or patterns, with commas between")
    add("--contenders", type=_contenders(), default="*", metavar="NAMES", help="likewise")
    add("--targets", action="store_true", help="only the rows that a target needs")
    _add_python(parser)


def _workloads() -> Callable[[str], set[str]]:
    return names_among(WORKLOADS, {"headline": HEADLINE, "rest": WORKLOADS.keys() - set(HEADLINE)})


def _contenders() -> Callable[[str], set[str]]:
    ours = [name for name, contender in CONTENDERS.items() if contender.is_asyncstreams]
    return names_among(CONTENDERS, {"ours": ours, "peers": CONTENDERS.keys() - set(ours)})


def _add_brokers(parser: argparse.ArgumentParser, required: bool = False) -> None:
    about = "a running Kafka on this machine" + ("" if required else ", in place of a private node")
    parser.add_argument("--brokers", required=required, help=about)


def _add_python(parser: argparse.ArgumentParser) -> None:
    about = "the interpreter for all contenders (BENCH_PYTHON)"
    parser.add_argument("--python", default=os.environ.get("BENCH_PYTHON"), help=about)


def _add_results(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--results", type=Path, metavar="FILE", help="where figures are kept (benchmarks/results.json)")
