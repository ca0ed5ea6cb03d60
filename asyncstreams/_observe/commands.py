"""Commands for an operator to paste. A key, a tenant or a step is quoted, so that a shell takes it for text."""

import shlex
from collections.abc import Sequence

from asyncstreams._formats.controls import Rate, Selector
from asyncstreams._plan import Plan


def command(plan: Plan, verb: str, *flags: str) -> str:
    return " ".join(["asyncstreams control", _quoted(plan.reference), verb, *flags, *map(_quoted, plan.flags)])


def flag(name: str, value: str) -> str:
    return f"--{name}={_quoted(value)}" if value.startswith("-") else f"--{name} {_quoted(value)}"


def _quoted(text: str) -> str:
    if not text.isprintable():  # Spelled out as bash and zsh read it, so that it cannot act on a terminal.
        return "$'" + "".join(f"\\x{byte:02x}" for byte in text.encode(errors="surrogateescape")) + "'"
    quoted = shlex.quote(text)
    return f"'{quoted}'" if quoted.startswith("=") else quoted  # zsh expands a word that starts so.


def readable(keys: Sequence[bytes]) -> str | None:
    """The first of a key's forms that is printable text."""
    texts = (key.decode(errors="surrogateescape") for key in keys)
    return next((text for text in texts if text.isprintable()), None)


def key_flag(keys: Sequence[bytes]) -> str:
    text = readable(keys)
    return flag("key-hex", keys[0].hex()) if text is None else flag("key", text)


def selector_flags(selector: Selector) -> list[str]:
    if selector.kind == "app":
        return []
    return [key_flag(selector.keys) if selector.kind == "key" else flag(selector.kind, selector.name)]


def rate_text(rate: Rate) -> str:
    return f"{rate.amount:.12g}/{rate.per:.12g}s" + ("/worker" if rate.scope == "worker" else "")
