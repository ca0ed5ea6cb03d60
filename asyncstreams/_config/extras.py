"""Imports that need an optional extra."""

import importlib
import importlib.metadata
import re
from types import ModuleType

from asyncstreams._api.errors import UsageError


def require(module: str, extra: str) -> ModuleType:
    """Import `module`, or say how to install the extra that brings it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        arguments = " ".join(f'"{requirement}"' for requirement in _requirements(extra))
        raise UsageError(f"This needs the {extra} extra ({error}). Install it with: pip install {arguments}") from error


def _requirements(extra: str) -> list[str]:
    try:
        declared = importlib.metadata.requires("asyncstreams") or []
    except importlib.metadata.PackageNotFoundError:
        declared = []
    marker = re.compile(rf"""extra\s*==\s*["']{re.escape(extra)}["']""")
    found = [line.partition(";")[0].strip() for line in declared if marker.search(line)]
    # No metadata means a checkout that was never installed, so the extra comes from that checkout.
    return found or [f".[{extra}]"]
