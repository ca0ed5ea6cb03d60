"""Which file feeds which topic, and where in a line its key is."""

import io
import os
import stat
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from asyncstreams._api.errors import UsageError
from asyncstreams._config.settings import nearest, topic_name
from asyncstreams._plan import Input, Plan

STDIN = "-"


class File(NamedTuple):
    name: str
    stream: io.FileIO

    @property
    def is_pipe(self) -> bool:
        return not stat.S_ISREG(os.fstat(self.stream.fileno()).st_mode)


@dataclass
class Supply:
    """A topic and the files that fill it, one after the other."""

    topic: str
    entry: Input
    files: list[File] = field(default_factory=list)
    key_field: str | None = None


class Sources:
    """The topics that a plan reads, but for its own repartitions."""

    def __init__(self, plan: Plan) -> None:
        entries = plan.outside_inputs
        self.named = {topic: entry for entry in entries for topic in entry.topics}
        self.patterns = {pattern: entry for entry in entries for pattern in entry.patterns}

    def find(self, topic: str) -> Input | None:
        matches = (entry for pattern, entry in self.patterns.items() if pattern.fullmatch(topic))
        return self.named.get(topic) or next(matches, None)

    def __str__(self) -> str:
        return ", ".join([*self.named, *(f"topics that match {pattern.pattern}" for pattern in self.patterns)])


def open_inputs(sources: Sources, inputs: list[str], keys: list[str]) -> list[Supply]:
    """Takes the values of `--input` and `--key`. Whatever is wrong with them is raised before a line is read."""
    places = [_place(sources, given) for given in inputs]
    if [path for _, path in places].count(STDIN) > 1:
        raise UsageError("Standard input can feed only one --input.")
    supplies: dict[str, Supply] = {}
    for topic, path in places:
        if (entry := sources.find(topic)) is None:
            hint = nearest(topic, sources.named) or f" It reads {sources}."
            raise UsageError(f"--input names {topic!r}, which the topology does not read.{hint}")
        supplies.setdefault(topic, Supply(topic_name(topic, "A topic"), entry)).files.append(_open(path))
    fields = _key_fields(keys, list(supplies))
    for supply in supplies.values():
        supply.key_field = fields.get(supply.topic, fields.get(""))
        if supply.key_field is None and supply.entry.kind != "source":
            raise UsageError(f"{supply.topic} is a table, so its lines need keys. Add --key {supply.topic}=FIELD.")
    return list(supplies.values())


def path_of(given: str) -> str:
    return given if os.path.exists(given) else given.partition("=")[2] or given


def _place(sources: Sources, given: str) -> tuple[str, str]:
    topic, equals, path = given.partition("=")
    if equals and (sources.find(topic) or not os.path.exists(given)):
        return topic, path
    streams = [topic for topic, entry in sources.named.items() if entry.kind == "source"]
    if (stem := Path(given).stem) in sources.named:
        return stem, given
    if len(only := streams or list(sources.named)) == 1 and not sources.patterns:
        return only[0], given
    if given != STDIN and sources.find(stem):
        return stem, given
    raise UsageError(f"The topology reads {sources}. Say which one {given} feeds, with --input TOPIC={given}")


def _open(path: str) -> File:
    try:
        if path == STDIN:
            return File("standard input", io.FileIO(0, closefd=False))
        return File(path, io.FileIO(path))
    except OSError as error:
        hint = "" if os.path.exists(path) else nearest(path, map(str, Path(path).parent.glob("*.*json*")))
        raise UsageError(f"--input cannot read {path!r}: {error.strerror}.{hint}") from None


def _key_fields(keys: list[str], topics: list[str]) -> dict[str, str]:
    """The field of each topic. That of the empty name is for all the others."""
    fields: dict[str, str] = {}
    for given in keys:
        topic, _, name = given.rpartition("=")
        if not name or (topic and topic not in topics):
            raise UsageError(f"--key takes FIELD or TOPIC=FIELD, for a topic with an --input: {', '.join(topics)}.")
        if fields.setdefault(topic, name) != name:
            raise UsageError("A topic has one key. To give each topic its own, write --key TOPIC=FIELD.")
    return fields
