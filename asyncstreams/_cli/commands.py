"""The list of commands, and the way from a command line to an exit status."""

import importlib.metadata
import sys
from collections.abc import Sequence
from contextlib import suppress

from asyncstreams._cli import run
from asyncstreams._cli.exits import explain
from asyncstreams._cli.parser import Parser

_COMMANDS = (run,)


def build_parser() -> Parser:
    parser = Parser(prog="asyncstreams", description="Runs and inspects asyncstreams apps.")
    with suppress(importlib.metadata.PackageNotFoundError):
        parser.add_argument("--version", action="version", version=importlib.metadata.version("asyncstreams"))
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for command in _COMMANDS:
        command.add_command(subparsers)
    return parser


def execute(words: Sequence[str]) -> int:
    parser = build_parser()
    if not words:
        parser.print_help(sys.stderr)
        return 2
    try:
        args = parser.read(words)
        return int(args.handler(args))
    except Exception as error:
        return explain(error)
