"""`asyncstreams run`: in this process on Kafka or on files, or in children that it watches over."""

import argparse
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from asyncstreams import _app
from asyncstreams._api.errors import UsageError
from asyncstreams._broker.protocol import Unavailable
from asyncstreams._cli.daily.history import run_history
from asyncstreams._cli.exits import CLEAN
from asyncstreams._cli.files.broker import FileBroker
from asyncstreams._cli.files.feeder import feeders_of
from asyncstreams._cli.files.inputs import STDIN, Sources, open_inputs, path_of
from asyncstreams._cli.files.session import Session
from asyncstreams._cli.loading import add_app_arguments, compile_app
from asyncstreams._cli.logs import add_log_arguments
from asyncstreams._cli.parser import Commands
from asyncstreams._cli.process import complete, tune_collector
from asyncstreams._cli.progress import show_progress
from asyncstreams._cli.reload import Reloader
from asyncstreams._cli.stopping import Stopper
from asyncstreams._cli.times import FORMS, stretch
from asyncstreams._cli.workers import Supervisor
from asyncstreams._config.settings import positive

_COMMIT_INTERVAL_ON_FILES = 0.2  # Outputs of stateful stages are printed at each commit.


def add_command(subparsers: Commands) -> None:
    about = "Runs an app on Kafka, or on files with no broker."
    parser = subparsers.add_parser("run", help="run an app on Kafka, or on files", description=about)
    parser.add_argument("--workers", metavar="N", default="1", help="run N processes, and restart those that crash")
    parser.add_argument("--reload", action="store_true", help="start again when a Python file or an input changes")
    parser.add_argument("--supervised", help=argparse.SUPPRESS)
    files = parser.add_argument_group("files")
    files.add_argument(
        "--input",
        action="append",
        default=[],
        metavar="[TOPIC=]FILE",
        help="read JSON Lines instead of Kafka, and print the outputs; - is standard input; may be repeated",
    )
    files.add_argument(
        "--key", action="append", default=[], metavar="[TOPIC=]FIELD", help="the field of each line that is its key"
    )
    history = parser.add_argument_group("history", "Prints the outputs, and leaves the group and its state alone.")
    history.add_argument("--from", dest="since", metavar="TIME", help=f"{FORMS} (default: start)")
    history.add_argument("--to", dest="until", metavar="TIME", help="the time to stop before (default: end)")
    add_log_arguments(parser)
    add_app_arguments(parser)
    parser.set_defaults(handler=run)


def run(args: argparse.Namespace) -> int:
    stopper = Stopper(supervised=args.supervised is not None)
    workers = positive(args.workers, "--workers")
    _refuse_contradictions(args, workers)
    if args.reload:
        folders = [Path(), Path(args.app.rpartition(":")[0]).parent]
        return complete(Reloader(args.words, folders, [Path(path_of(each)) for each in args.input]).run(stopper))
    if args.input or _is_history(args):
        return _run_in_memory(args, stopper)
    try:
        return _run_on_kafka(args, stopper, workers)
    except Unavailable as error:
        error.args = (
            f"{error}\n  To run on Kafka:         asyncstreams run {args.app} --brokers HOST:PORT"
            f"\n  To run with no broker:   asyncstreams run {args.app} --input FILE.jsonl --key FIELD",
        )
        raise


def _is_history(args: argparse.Namespace) -> bool:
    return args.since is not None or args.until is not None


def _refuse_contradictions(args: argparse.Namespace, workers: int) -> None:
    if _is_history(args) and args.input:
        raise UsageError("--from and --to pick records on Kafka. Leave out either them or --input.")
    if _is_history(args) and workers > 1:
        raise UsageError("--from and --to run in one process. Leave out either them or --workers.")
    if args.key and not args.input:
        raise UsageError("--key names a field of the lines of an --input. On Kafka, records bring their own keys.")
    if args.input and args.brokers:
        raise UsageError("--input runs with no broker. Leave out either it or --brokers.")
    if args.input and workers > 1:
        raise UsageError("--input runs in one process. Leave out either it or --workers.")
    if args.reload and STDIN in map(path_of, args.input):
        raise UsageError("--reload cannot read standard input again. Give --input a file.")


def _run_on_kafka(args: argparse.Namespace, stopper: Stopper, workers: int) -> int:
    plan, settings = compile_app(args)
    if workers > 1:
        return complete(Supervisor(args.words, plan, settings, workers).run(stopper))

    def launched(launch: _app.Launch) -> None:
        stopper.wrap_handler(settings.shutdown_timeout)
        if not args.supervised:
            show_progress(launch)

    tune_collector(settings.concurrency)
    complete(_app.run(plan, settings, launched))
    return CLEAN


def _run_in_memory(args: argparse.Namespace, stopper: Stopper) -> int:
    since, until = stretch(args.since, args.until)
    fixed: dict[str, object] = {"create_topics": True, "until_caught_up": False, "offset_reset": "earliest"}
    if _is_history(args):
        fixed["http"] = args.http  # A live worker may have the app's own port.
    plan, settings = compile_app(args, fixed | {"commit_interval": args.commit_interval or _COMMIT_INTERVAL_ON_FILES})
    supplies = open_inputs(Sources(plan), args.input, args.key)

    def launched(launch: _app.Launch) -> None:
        stopper.wrap_handler(settings.shutdown_timeout)
        if sys.stdout and not sys.stdout.isatty():
            show_progress(launch, backlog=False)

    async def work() -> None:
        with tempfile.TemporaryDirectory(prefix="asyncstreams-", ignore_cleanup_errors=True) as state_dir:
            private = replace(settings, state_dir=state_dir)
            if _is_history(args):
                await run_history(plan, private, since, until, launched)
            else:
                broker = FileBroker(plan, private)
                await Session(plan, private, broker, feeders_of(broker, plan, supplies)).run(launched)

    tune_collector(settings.concurrency)
    complete(work())
    return CLEAN
