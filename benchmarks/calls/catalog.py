"""Collects the rows and the targets of the modules beside it."""

import importlib
import pkgutil
from collections.abc import Callable

from benchmarks import calls
from benchmarks.calls.rig import Figures, Rig
from benchmarks.targets import Target

_names = [found.name for found in pkgutil.iter_modules(calls.__path__, f"{calls.__name__}.")]
_modules = [importlib.import_module(name) for name in _names if name != __name__]

CALL_ROWS: dict[str, Callable[[Rig], Figures]] = {
    name: measure for module in _modules for name, measure in getattr(module, "ROWS", {}).items()
}
CALL_TARGETS: list[Target] = [target for module in _modules for target in getattr(module, "TARGETS", ())]
