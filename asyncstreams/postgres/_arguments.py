"""Checks what a program says about its database, and quotes the names among it."""

import re
from collections.abc import Sequence
from datetime import timedelta
from urllib.parse import parse_qs, urlsplit

from asyncstreams import UsageError

_LONGEST_IDENTIFIER = 63  # Bytes. PostgreSQL cuts a longer one short, which may then be another table's name.
_LONGEST_NAME = 200
_LONGEST_KEEP = timedelta(days=36_500)
_HOST = re.compile(r"(\[[^\]]+\]|[^:\[\]]*)(:\d*)?")


def check_url(url: object) -> None:
    """asyncpg quotes the part of a URL that it cannot read, or takes it for a host. That is often the password."""
    if not (isinstance(url, str) and _is_unambiguous(url)):
        raise UsageError(
            "Database takes a URL of the form postgresql://user:password@host:port/database. Percent-encode any of "
            "@ / ? # [ ] & % within a part of it, as urllib.parse.quote(part, safe='') does. The URL that it was "
            "given is not shown, since it may hold a password."
        )


def _is_unambiguous(url: str) -> bool:
    try:
        parts = urlsplit(url)
        if parts.query:
            parse_qs(parts.query, strict_parsing=True)
    except ValueError:
        return False
    return (
        url.startswith(("postgresql://", "postgres://"))
        and "#" not in url
        and url.count("@") == parts.netloc.count("@") <= 1
        and all(_HOST.fullmatch(host) for host in parts.netloc.rpartition("@")[2].split(","))
    )


def identifier(name: object, what: str) -> str:
    if not isinstance(name, str) or not name or re.search("[\0\ud800-\udfff]", name):
        raise UsageError(f"{what} must be a name in PostgreSQL, not {name!r}.")
    if len(name.encode()) > _LONGEST_IDENTIFIER:
        raise UsageError(f"{what} has at most {_LONGEST_IDENTIFIER} bytes in PostgreSQL, and {name!r} is longer.")
    return name


def quoted(*names: str) -> str:
    return ".".join('"' + name.replace('"', '""') + '"' for name in names)


def table_name(table: object) -> list[str]:
    """The table's name, after its schema's if that is given."""
    parts = table.split(".") if isinstance(table, str) else list(table) if isinstance(table, tuple) else []
    if not 1 <= len(parts) <= 2:
        raise UsageError(f"A table is 'name', 'schema.name', or ('schema', 'name') if those hold dots, not {table!r}.")
    return [identifier(part, "A table or schema") for part in parts]


def key_columns(key: object) -> list[str]:
    given = key if isinstance(key, Sequence) and not isinstance(key, str) else [key]
    columns = [identifier(column, "A key column") for column in given]
    if not columns or len(set(columns)) < len(columns):
        raise UsageError(f"key= takes a column's name, or a tuple of different ones, not {key!r}.")
    return columns


def step_name(name: object) -> str:
    if not (isinstance(name, str) and re.fullmatch(rf"[\w.-]{{1,{_LONGEST_NAME}}}", name)):
        raise UsageError(f"name= takes up to {_LONGEST_NAME} letters, digits, dots, dashes and underscores: {name!r}.")
    return name


def seconds_to_keep(keep: object) -> float:
    seconds = keep.total_seconds() if isinstance(keep, timedelta) else keep
    if (
        isinstance(seconds, int | float)
        and not isinstance(seconds, bool)
        and 0 < seconds <= _LONGEST_KEEP.total_seconds()
    ):
        return float(seconds)
    raise UsageError(f"keep= takes seconds or a timedelta, above 0 and up to 100 years, not {keep!r}.")
