"""The public API as text. `python -m tests.api.surface` rewrites `public_api.txt` from today's code.

Annotations are left out, since each Python prints them in its own way. `typed_program.py` pins the types.
"""

import asyncio
import dataclasses
import dis
import importlib
import inspect
import itertools
import pkgutil
import re
import tempfile
from pathlib import Path
from typing import Any, Literal, get_args, get_origin
from unittest import mock

from msgspec import Struct
from prometheus_client.parser import text_string_to_metric_families

import asyncstreams
from asyncstreams._api.context import KeyMap, KeyValue
from asyncstreams._broker.memory import MemoryBroker
from asyncstreams._calls.policies import StepOptions
from asyncstreams._cli import status as status_command
from asyncstreams._cli.commands import build_parser
from asyncstreams._config import settings as _settings
from asyncstreams._observe import http
from asyncstreams._observe.metrics import exposition
from asyncstreams._plan import UNKNOWN
from tests.observe.rig import Rig, at_work, client, shop, until

SNAPSHOT = Path(__file__).with_name("public_api.txt")

# Programs are handed these and never make them, so their constructors may change.
HANDED_OUT = {
    *("App", "Context", "DeadLetter", "GlobalTable", "KeyMap", "KeyValue", "Resource", "Serde", "Stream", "Table"),
    *("WindowedStream", "WindowedTable"),
    *("PartitionStatus", "StandbyStatus", "Status", "StepStatus", "Unfinished", "Verdict"),
}


def public(names):
    return sorted({name for name in names if not name.startswith("_")})


def is_ours(kind):
    return kind.__module__.partition(".")[0] == "asyncstreams"


def public_modules():
    found = (each.name for each in pkgutil.walk_packages(asyncstreams.__path__, "asyncstreams."))
    return [asyncstreams, *(importlib.import_module(name) for name in sorted(found) if "._" not in name)]


def set_on_self(method):
    for load, store in itertools.pairwise(dis.get_instructions(method)):
        loaded = load.argval[-1:] if isinstance(load.argval, tuple) else (load.argval,)  # 3.13 loads two at once.
        if store.opname == "STORE_ATTR" and loaded == ("self",):
            yield store.argval


def members(kind):
    """The public names that our code gives a class or its instances."""
    names = []
    for base in filter(is_ours, kind.__mro__):
        names += vars(base)
        for method in filter(inspect.isfunction, vars(base).values()):
            names += set_on_self(method)
    return public(names)


class Shown(str):
    __repr__ = str.__str__


def default(value):
    if value is UNKNOWN:
        return Shown("<inferred>")
    if value is not inspect.Parameter.empty and (value is Any or isinstance(value, type)):
        return Shown(value.__name__)
    return value


def signature(function):
    parameters = [each for each in inspect.signature(function).parameters.values() if each.name != "self"]
    bare = [each.replace(annotation=each.empty, default=default(each.default)) for each in parameters]
    return str(inspect.Signature(bare))


def describe_function(name, function):
    return f"{'async ' if inspect.iscoroutinefunction(function) else ''}{name}{signature(function)}"


def describe_class(name, kind):
    made_here = issubclass(kind, Struct) or any("__init__" in vars(base) for base in filter(is_ours, kind.__mro__))
    head = name + (signature(kind) if made_here and name not in HANDED_OUT else "")
    if issubclass(kind, Exception):
        head += f": {', '.join(base.__name__ for base in kind.__bases__)}"
    yield f"class {head}"
    fields = dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ()
    words = {each.name: get_args(each.type) for each in fields if get_origin(each.type) is Literal}
    for member in members(kind):
        if inspect.isroutine(found := getattr(kind, member, None)):
            yield f"    {describe_function(member, found)}"
        else:
            yield f"    {member}" + (f": {' | '.join(sorted(words[member]))}" if member in words else "")


def python_names():
    for module in public_modules():
        yield f"\n# {module.__name__}\n"
        for name in sorted(module.__all__):
            found = getattr(module, name)
            yield from describe_class(name, found) if inspect.isclass(found) else [describe_function(name, found)]
    yield "\n# What ctx.state(store) returns\n"
    yield from list(describe_class("KeyMap", KeyMap))[1:]
    yield from list(describe_class("KeyValue", KeyValue))[1:]
    yield "\n# Step options\n"
    yield from sorted(StepOptions.__optional_keys__)


def settings():
    yield "\n# Settings: keyword=default, variable\n"
    defaults = _settings.resolve("NAME", {}, {})
    for name in sorted(_settings.FIELDS):
        variable = "in code only" if name in _settings.CODE_ONLY else _settings.as_variable(name)
        yield f"{name}={getattr(defaults, name)!r}, {variable}"


def arguments(parser):
    for action in parser._actions:
        if action.help != "==SUPPRESS==" and action.dest != "help" and not isinstance(action.choices, dict):
            value = "" if action.nargs == 0 else f" {'|'.join(action.choices or ['VALUE'])}"
            yield action.dest, " ".join(action.option_strings) + value if action.option_strings else action.dest.upper()


def commands():
    parser = build_parser()
    yield "\n# Commands\n"
    setting_flags = set()
    for name, command in sorted(parser._commands.items()):
        found = list(arguments(command))
        flags = {text for dest, text in found if dest in _settings.FIELDS}
        assert not flags or not setting_flags or flags == setting_flags, f"{name} takes other settings than the rest"
        setting_flags |= flags
        yield f"asyncstreams {name}{' [SETTINGS]' if flags else ''}"
        yield from sorted(f"    {text}" for _, text in found if text not in flags)
    yield "SETTINGS"
    yield from sorted(f"    {text}" for text in setting_flags)


def paths(data, prefix=""):
    """The dotted name of every field in JSON data."""
    for name, value in data.items():
        yield prefix + name
        for each in value if isinstance(value, list) else [value]:
            if isinstance(each, dict):
                yield from paths(each, f"{prefix}{name}{'[]' if isinstance(value, list) else ''}.")


def metrics(text):
    kinds = dict(re.findall(r"^# TYPE (asyncstreams_\w+) (\w+)$", text, re.MULTILINE))
    for family in text_string_to_metric_families(text):
        name = family.name + ("_total" if family.type == "counter" else "")
        if name in kinds:
            labels = sorted({label for sample in family.samples for label in sample.labels})
            yield f"{name}{{{','.join(labels)}}} {kinds[name]}"


async def served():
    """What a worker with one stuck record really serves."""
    with tempfile.TemporaryDirectory() as directory, mock.patch.object(http, "serving", wraps=http.serving) as serving:
        rig = Rig(Path(directory))
        try:
            (launch,) = await at_work(rig)
            async with client(launch.url) as session:
                page = (await session.get("/status")).json()
            with mock.patch.object(status_command, "KafkaBroker", lambda given: MemoryBroker(rig.cluster, given)):
                await until(lambda: "shop.workers.manifest" in rig.cluster.topics())
                report, _ = await status_command._ask(*shop()._compile({}, {}))
            status, reading = launch._observer.survey()
        finally:
            await rig.close()
    # A metric shows its labels only while it has a value.
    status = dataclasses.replace(
        status,
        steps=tuple(dataclasses.replace(each, concurrency=1) for each in status.steps),
        partitions=tuple(dataclasses.replace(each, restored=1, lag=1, backlog=1) for each in status.partitions),
    )
    return [
        *("\n# HTTP routes\n", *sorted(serving.call_args.args[1])),
        *("\n# Fields of /status\n", *sorted(set(paths(page)))),
        *("\n# Fields of asyncstreams status --json\n", *sorted(set(paths(report)))),
        *("\n# Metrics\n", *sorted(metrics(exposition(status, reading).decode()))),
    ]


async def surface():
    return "\n".join([*python_names(), *settings(), *commands(), *await served()]).lstrip() + "\n"


if __name__ == "__main__":
    SNAPSHOT.write_text(asyncio.run(surface()))
