"""From `app:topology` and the setting flags to a plan and its settings."""

import argparse
import importlib
import inspect
import os
import sys
from collections.abc import Collection, Mapping
from pathlib import Path
from types import ModuleType

from asyncstreams._api.errors import UsageError
from asyncstreams._cli.exits import AppCodeError
from asyncstreams._config.settings import CODE_ONLY, FIELDS, PREFIX, Settings, as_flag, nearest
from asyncstreams._graph.hints import signature
from asyncstreams._plan import Plan
from asyncstreams._topology import Topology

_FORMS = "Name it as module:name or path.py:name, such as app:topology."

_METAVARS = {
    "brokers": "HOST:PORT",
    "dead_letter": "TOPIC",
    "state_dir": "DIR",
    "http": "[HOST:]PORT",
    "advertise": "URL",
    "query_address": "[HOST:]PORT",
    **dict.fromkeys(("ssl_cafile", "ssl_certfile", "ssl_keyfile"), "FILE"),
}


def add_app_arguments(parser: argparse.ArgumentParser, without: Collection[str] = ()) -> None:
    """`without` names the settings whose flags mean something else to the command."""
    parser.usage = "%(prog)s app:topology [flags]"
    parser.add_argument(
        "app", metavar="app:topology", help="module:name or path.py:name, of a topology or a function that returns one"
    )
    group = parser.add_argument_group("settings", f"A flag beats its {PREFIX}* variable, which beats the code.")
    for name, setting in FIELDS.items():
        if name in CODE_ONLY or name in without:
            continue
        about, default = setting.metadata["about"].replace("%", "%%"), setting.default
        if isinstance(default, bool):
            about += f" (default: {'yes' if default else 'no'})"
            group.add_argument(as_flag(name), action=argparse.BooleanOptionalAction, help=about)
        else:
            about += f" (default: {default})" if default else ""
            kind = {int: "N", float: "SECONDS"}.get(type(default)) or _METAVARS.get(name, "VALUE")
            group.add_argument(as_flag(name), metavar=kind, help=about)


def compile_app(args: argparse.Namespace, overrides: Mapping[str, object] | None = None) -> tuple[Plan, Settings]:
    """`overrides` are settings that the command itself decides."""
    flags = {name: value for name in FIELDS if (value := getattr(args, name, None)) is not None}
    plan, settings = load_topology(args.app)._compile({}, os.environ, flags | dict(overrides or {}))
    plan.reference = args.app
    return plan, settings


def load_topology(reference: str) -> Topology:
    where, colon, name = reference.rpartition(":")
    if not colon or "\\" in name or "/" in name:  # The colon of a Windows drive names nothing.
        where, name = reference, ""
    if not where:
        raise UsageError(f"{reference!r} does not say where the topology is. {_FORMS}")
    module = _import(_module_of_file(Path(where)) if _is_path(where) else where)
    found: object = module
    for part in name.removesuffix("()").split("."):
        if not part or not hasattr(found, part):
            problem = f"{where} has nothing called {name}." if name else f"{where} needs a name after a colon."
            raise UsageError(f"{problem}{_candidates(module, where) or nearest(part, dir(found))}")
        found = getattr(found, part)
    if callable(found):
        found, reference = _call(found, reference), f"What {reference} returns"
    if not isinstance(found, Topology):
        kind = "None" if found is None else f"of type {type(found).__name__}"
        raise UsageError(f"{reference} is {kind}, not a Topology.{_candidates(module, where)}")
    return found


def _is_path(where: str) -> bool:
    return where.endswith(".py") or "/" in where or "\\" in where


def _module_of_file(path: Path) -> str:
    """Makes the file importable by name, as the processes of `run_in="process"` need it to be."""
    if not path.is_file():
        hint = nearest(str(path), (str(other) for other in path.parent.glob("*.py")))
        raise UsageError(f"There is no file {path}.{hint}")
    if path.suffix != ".py" or "." in path.stem:
        raise UsageError(f"Python cannot import {path}. Its name must end in .py, and have no other dot.")
    path = path.absolute()
    root, parts = path.parent, [] if path.stem == "__init__" else [path.stem]
    while (root / "__init__.py").is_file() and root != root.parent:
        root, parts = root.parent, [root.name, *parts]
    sys.path.insert(0, str(root))
    if parts[0] in sys.modules:
        raise UsageError(f"{path} cannot be imported, since another module is already called {parts[0]}. Rename it.")
    return ".".join(parts)


def _import(name: str) -> ModuleType:
    if name.startswith(".") or name.endswith("."):
        raise UsageError(f"{name!r} is not the full name of a module. {_FORMS}")
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise AppCodeError(f"{name} could not be imported.") from error
        hint = nearest(name, (path.stem for path in Path().glob("*.py"))) or f" {_FORMS}"
        raise UsageError(f"There is no module {name} in {os.getcwd()} or among the installed ones.{hint}") from None
    except (Exception, SystemExit) as error:
        raise AppCodeError(f"{name} could not be imported.") from error


def _call(factory: object, reference: str) -> object:
    if not callable(factory) or inspect.iscoroutinefunction(factory) or not _takes_nothing(factory):
        raise UsageError(f"{reference} must be a Topology, or a plain function that returns one and needs no argument.")
    try:
        return factory()
    except (Exception, SystemExit) as error:
        raise AppCodeError(f"{reference} could not build the topology.") from error


def _takes_nothing(function: object) -> bool:
    try:
        signature(function).bind()
    except (TypeError, ValueError):
        return False
    return True


def _candidates(module: ModuleType, where: str) -> str:
    found = [f"{where}:{name}" for name, value in vars(module).items() if isinstance(value, Topology)]
    return f" Did you mean {' or '.join(found)}?" if found else ""
