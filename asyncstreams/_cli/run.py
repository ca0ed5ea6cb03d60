"""`asyncstreams run`."""

import argparse

from asyncstreams import _app
from asyncstreams._cli.exits import CLEAN
from asyncstreams._cli.loading import add_app_arguments, compile_app
from asyncstreams._cli.logs import add_log_arguments, start_logs
from asyncstreams._cli.parser import Commands
from asyncstreams._cli.process import complete, tune_collector


def add_command(subparsers: Commands) -> None:
    parser = subparsers.add_parser("run", help="run an app on Kafka, or on files")
    add_log_arguments(parser)
    add_app_arguments(parser)
    parser.set_defaults(handler=run)


def run(args: argparse.Namespace) -> int:
    start_logs(args)
    plan, settings = compile_app(args)
    tune_collector()
    complete(_app.run(plan, settings))
    return CLEAN
