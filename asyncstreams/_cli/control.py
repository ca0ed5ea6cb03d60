"""`asyncstreams control`: pauses, retries, skips and tunes an app, through its controls topic."""

import argparse
import re
import sys
from datetime import UTC, datetime
from typing import Any

import msgspec

from asyncstreams._api.control import Control
from asyncstreams._api.errors import AsyncStreamsError, UsageError
from asyncstreams._broker.brief import opened
from asyncstreams._broker.kafka import KafkaBroker
from asyncstreams._calls.policies import Limit
from asyncstreams._cli.exits import CLEAN
from asyncstreams._cli.loading import add_app_arguments, compile_app
from asyncstreams._cli.parser import Commands
from asyncstreams._cli.process import complete
from asyncstreams._config.settings import Settings, as_flag, nearest
from asyncstreams._control.controls import Controls
from asyncstreams._control.selectors import KeyText
from asyncstreams._environment import Environment
from asyncstreams._plan import Plan

_SELECTORS = ("key", "key_hex", "tenant", "step", "topic")
_OPTIONS = ("concurrency", "rate", "timeout")
# What each verb does, and the flags that it takes.
_VERBS = {
    "pause": ("starts no new call for what is selected", (*_SELECTORS, "reason")),
    "resume": ("lifts the pause that has this selector", _SELECTORS),
    "retry": ("tries now what waits for a retry or a breaker", _SELECTORS),
    "skip": ("gives up the oldest unfinished record of --key", ("key", "key_hex", "topic", "reason")),
    "unskip": ("withdraws the skips of --key that have not found a record yet", ("key", "key_hex")),
    "set": ("overrides options of --step", ("step", *_OPTIONS, "reason")),
    "unset": ("gives --step the options of the code again", ("step",)),
    "list": ("prints the controls in force", ()),
}
_LIFTS = {"resume": "pause", "unset": "override", "unskip": "waiting skip"}
_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86_400}
_NUMBER = r"\d{1,15}(?:\.\d{1,15})?"
_UNIT = "|".join(_SECONDS)


def add_command(subparsers: Commands) -> None:
    parser = subparsers.add_parser(
        "control",
        help="pause, resume, retry, skip or tune a running app",
        description="Steers every worker of an app. Pauses, overrides and skips outlast restarts.",
        epilog="verbs:\n" + "\n".join(f"  {verb:8}{about}" for verb, (about, _) in _VERBS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--reason", metavar="TEXT", help="why, for whoever finds the control later")
    selectors = parser.add_argument_group("selectors", "With none, a control is for the whole app.")
    selectors.add_argument("--key", help="a key: the text of a string, or else JSON")
    selectors.add_argument("--key-hex", metavar="HEX", help="a key, by its bytes")
    selectors.add_argument("--tenant", metavar="NAME", help="a tenant")
    selectors.add_argument("--step", metavar="NAME", help="a step, as `describe` names it")
    selectors.add_argument("--topic", metavar="NAME", help="a topic that the app reads")
    options = parser.add_argument_group("options for set")
    options.add_argument("--concurrency", metavar="N", help="the step's calls at once on each worker")
    options.add_argument("--rate", metavar="N/TIME", help="such as 100/1s for the app, or 5/1m/worker for each worker")
    options.add_argument("--timeout", metavar="TIME", help="for each call, such as 30 or 30s, 500ms or 2m")
    add_app_arguments(parser, without=("concurrency",))
    parser.add_argument("verb", metavar="VERB", help=", ".join(_VERBS))
    parser.usage = "%(prog)s app:topology VERB [flags]"
    parser.set_defaults(handler=control)


def control(args: argparse.Namespace) -> int:
    arguments = read_arguments(args)
    complete(_control(*compile_app(args), args.verb, arguments))
    return CLEAN


def read_arguments(args: argparse.Namespace) -> dict[str, Any]:
    """What the verb's method takes."""
    verb = args.verb
    flags = vars(args)
    if verb not in _VERBS:
        raise UsageError(f"{verb!r} is not a verb.{nearest(verb, _VERBS)} The verbs are {', '.join(_VERBS)}.")
    given = {name: flags[name] for name in (*_SELECTORS, *_OPTIONS, "reason") if flags[name] is not None}
    for name in given.keys() - _VERBS[verb][1]:
        raise UsageError(f"{verb} does not take {as_flag(name)}. See `asyncstreams control --help`.")
    if "key" in given and "key_hex" in given:
        raise UsageError("Give --key or --key-hex, not both.")
    readers = {"key": KeyText, "key_hex": _bytes, "concurrency": _count, "rate": _rate, "timeout": _time}
    arguments = {name.removesuffix("_hex"): readers.get(name, str)(text) for name, text in given.items()}
    needed = {"skip": "key", "unskip": "key", "set": "step", "unset": "step"}.get(verb)
    if needed and needed not in arguments:
        raise UsageError(f"{verb} needs {as_flag(needed)}.")
    return arguments


def _bytes(text: str) -> bytes:
    try:
        return bytes.fromhex(text)
    except ValueError:
        raise UsageError("--key-hex takes pairs of hexadecimal digits, such as 0000002a.") from None


def _count(text: str) -> int:
    if not re.fullmatch(r"\d{1,9}", text):
        raise UsageError(f"--concurrency takes a whole number, not {text!r}.")
    return int(text)


def _time(text: str) -> float:
    if not (found := re.fullmatch(f"({_NUMBER})({_UNIT})?", text)):
        raise UsageError(f"--timeout takes a time such as 30s, 500ms or 2m, not {text!r}.")
    return float(found[1]) * _SECONDS[found[2] or "s"]


def _rate(text: str) -> Limit:
    if not (found := re.fullmatch(f"({_NUMBER})/({_NUMBER})?({_UNIT})(/worker)?", text)):
        raise UsageError(f"--rate takes calls and a time, such as 100/1s or 5/1m/worker, not {text!r}.")
    return Limit(float(found[1]), float(found[2] or 1) * _SECONDS[found[3]], "worker" if found[4] else "app")


async def _control(plan: Plan, settings: Settings, verb: str, arguments: dict[str, Any]) -> None:
    broker = KafkaBroker(settings)
    controls = Controls(plan, settings, broker, Environment(KafkaBroker))
    async with opened(broker):
        if verb == "list":
            _show(await controls.list(), "No control is in force.")
            return
        before = await controls.list()
        result = await getattr(controls, verb)(**arguments)
        if verb == "skip" and result is None:
            raise AsyncStreamsError("Nothing was skipped, since the key has no unfinished record.")
        after = [result] if verb == "skip" else await controls.list()
        _note(_what_happened(verb, before, after, arguments))
        _show(after, "")
        if not await broker.group_members():
            effect = "so this has no effect" if verb == "retry" else "and will follow this when it starts"
            _note(f"{settings.group} is not running, {effect}.")


def _what_happened(verb: str, before: list[Control], after: list[Control], arguments: dict[str, Any]) -> str:
    rest = " These controls are in force:" if after else ""
    if verb == "skip":
        return "No worker has come to the record yet:" if after[0].offset is None else "Skipped:"
    if verb == "retry":
        return f"Asked the workers to try now.{rest}"
    if verb == "resume" and not arguments and all(control in after for control in before):
        return f"The whole app was not paused. Any tenant that failure_limit had paused goes on.{rest}"
    if verb in _LIFTS and all(control in after for control in before) and "tenant" not in arguments:
        return f"There was no such {_LIFTS[verb]} to lift.{rest}"
    return f"Done.{rest or ' No control is in force.'}"


def _note(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def _show(controls: list[Control], if_none: str) -> None:
    """Prints sentences on a terminal, and JSON Lines otherwise."""
    if if_none and not controls:
        _note(if_none)
    for each in controls:
        print(_lines(each) if sys.stdout.isatty() else msgspec.json.encode(each).decode(), flush=True)


def _lines(control: Control) -> str:
    since = datetime.fromtimestamp(control.since, UTC).strftime("%Y-%m-%d %H:%M:%SZ")
    reason = f" Reason: {control.reason}" if control.reason else ""
    return f"{since}  {control.summary}{reason}" + (f"\n    To lift it: {control.undo}" if control.undo else "")
