"""The list of commands, and the way from a command line to an exit status."""

import importlib.metadata
import signal
import sys
from collections.abc import Sequence
from contextlib import suppress

from asyncstreams._api.errors import AsyncStreamsError
from asyncstreams._cli import control, describe, replay, reset, run, status, top
from asyncstreams._cli.child import DELIBERATE
from asyncstreams._cli.daily import create, get, letters, seek, send, tail
from asyncstreams._cli.exits import CLEAN, MISUSED, explain
from asyncstreams._cli.files.printer import nobody_reads
from asyncstreams._cli.logs import start_logs
from asyncstreams._cli.parser import Parser

_COMMANDS = (run, describe, create, send, tail, get, letters, seek, top, status, control, replay, reset)


def build_parser() -> Parser:
    parser = Parser(prog="asyncstreams", description="Runs and inspects asyncstreams apps.")
    with suppress(importlib.metadata.PackageNotFoundError):
        parser.add_argument("--version", action="version", version=importlib.metadata.version("asyncstreams"))
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for command in _COMMANDS:
        command.add_command(subparsers)
    return parser


def execute(words: Sequence[str]) -> int:
    parser, supervised = build_parser(), False
    if not words:
        parser.print_help(sys.stderr)
        return MISUSED
    try:
        args = parser.read(words)
        supervised = getattr(args, "supervised", None) is not None
        start_logs(args)
        if args.handler is not run.run:
            signal.signal(signal.SIGINT, signal.default_int_handler)
        return int(args.handler(args))
    except KeyboardInterrupt:
        return explain(AsyncStreamsError("Interrupted."))
    except AsyncStreamsError as error:
        return explain(error) + (DELIBERATE if supervised else 0)
    except Exception as error:
        return CLEAN if isinstance(error, BrokenPipeError) and nobody_reads() else explain(error)
