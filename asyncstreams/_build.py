"""Which modules are compiled, and whether the compiled ones may be used. `setup.py` reads this file too.

The extension's name holds a digest of the source that it was made from. So after an edit in a checkout it is simply
not found, and the source runs as it is.
"""

import hashlib
import sys
from importlib.machinery import EXTENSION_SUFFIXES, SOURCE_SUFFIXES, FileFinder, SourceFileLoader
from pathlib import Path
from typing import Literal

PACKAGE = Path(__file__).parent

# The synchronous code that runs for each record. Nothing that awaits belongs here, and no msgspec Struct, whose
# annotations would be erased. A subclass of a compiled class must be compiled too.
COMPILED = {
    "_core": (
        *("buffer", "event_time", "inputs", "intake", "job", "lanes", "offsets", "outbox", "phase", "scheduler"),
        *("stream_time", "task", "timers", "turns"),
    ),
    "_calls": (
        *("breakers", "call", "caller", "checkpoint_rows", "gates", "limits", "lines", "record_tenant", "step_lines"),
        *("tenants", "timing"),
    ),
    "_operators": (
        *("batches", "destination", "fan", "joins", "live", "merge", "process", "repartition", "sinks", "sources"),
        *("checkpointed", "conclusion", "gathering", "parts", "stateful", "steps", "tables", "windows"),
        *("dependants", "derived", "distinct", "foreign", "history", "maps", "regroup", "table_rows"),
    ),
    "_state": ("cache", "keyed", "large_keys", "timer_index", "values"),
    "_codecs": ("copies",),
    "_formats": ("checkpoints", "foreign", "names", "partitioner", "sightings", "stamps", "tables"),
    "_broker": ("spool",),
    "_broker/kafka": ("packing",),
}


def sources() -> list[Path]:
    return [PACKAGE / package / f"{module}.py" for package, modules in COMPILED.items() for module in modules]


def extension_name() -> str:
    digest = hashlib.blake2b(b"".join(source.read_bytes() for source in sources()), digest_size=8)
    return f"_compiled_{digest.hexdigest()}"


def is_built() -> bool:
    """Whether this interpreter has an extension that was made from the present source."""
    found = [path.name for path in PACKAGE.glob(f"_compiled_*{EXTENSION_SUFFIXES[0]}")]
    return bool(found) and f"{extension_name()}__mypyc{EXTENSION_SUFFIXES[0]}" in found


def use_source() -> None:
    """Makes imports pass over the compiled modules. It must come before the first of them is imported."""
    for package in COMPILED:
        folder = str(PACKAGE / package)
        sys.path_importer_cache[folder] = FileFinder(folder, (SourceFileLoader, SOURCE_SUFFIXES))


def pass_over_stale_modules() -> None:
    if any(PACKAGE.glob(f"_core/*{EXTENSION_SUFFIXES[0]}")) and not is_built():
        use_source()


def running() -> Literal["compiled", "plain"]:
    """Which build this process has imported."""
    core = str(sys.modules["asyncstreams._core.job"].__file__)
    return "compiled" if core.endswith(EXTENSION_SUFFIXES[0]) else "plain"
