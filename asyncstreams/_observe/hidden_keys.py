"""A report names a key only by where its record is. Whoever shows the report looks the key up there.

So no key is written to the topic for reports, and nobody learns one who may not read its record.
"""

import re
from collections.abc import Collection
from contextlib import aclosing, suppress
from dataclasses import replace

import anyio

from asyncstreams._api.errors import AsyncStreamsError
from asyncstreams._broker.protocol import Broker, Partition
from asyncstreams._core.job import Job
from asyncstreams._observe.commands import key_flag
from asyncstreams._observe.status import Status, Unfinished, Verdict
from asyncstreams._observe.text import key_text

_MARK = re.compile(r"<key at ([\w.-]+)\[(\d{1,9})\]@(\d{1,18})>")
_FLAG = re.compile(r"--key '(<key [^>]*>)'")
_WORTH_A_LOOK = 5  # The age of a record. A younger one will have finished before anyone reads its key.
_MOST_LOOKUPS = 20
_MOST_KEPT = 1000
_PATIENCE = 1


def mark_of(job: Job) -> str | None:
    if not job.key:
        return key_text(job.key)
    return f"<key at {job.partition}@{job.record.offset}>" if job.record else "<key of a timer>"


class KeyFinder:
    """Reads only from `topics`, whatever a report says. A key that it does not find in time stays a mark."""

    def __init__(self, broker: Broker, topics: Collection[str]) -> None:
        self._broker = broker
        self._topics = topics
        self._keys: dict[str, bytes | None] = {}

    async def look_up(self, statuses: Collection[Status]) -> None:
        records = [record for status in statuses for each in status.partitions for record in (each.oldest, *each.stuck)]
        texts = [status.verdict.summary for status in statuses]
        texts += [record.key for record in records if record and record.key and record.age >= _WORTH_A_LOOK]
        marks = {found[0]: found for text in texts for found in _MARK.finditer(text) if found[1] in self._topics}
        if len(self._keys) > _MOST_KEPT:
            self._keys = {mark: key for mark, key in self._keys.items() if mark in marks}
        wanted = [found for mark, found in marks.items() if mark not in self._keys]
        with anyio.move_on_after(_PATIENCE):
            async with anyio.create_task_group() as reads:
                for found in wanted[:_MOST_LOOKUPS]:
                    reads.start_soon(self._read, found[0], Partition(found[1], int(found[2])), int(found[3]))

    def reveal(self, status: Status) -> Status:
        partitions = tuple(
            replace(each, oldest=each.oldest and self._record(each.oldest), stuck=tuple(map(self._record, each.stuck)))
            for each in status.partitions
        )
        return replace(status, verdict=self._verdict(status.verdict), partitions=partitions)

    async def _read(self, mark: str, partition: Partition, offset: int) -> None:
        key = None
        with suppress(AsyncStreamsError):
            async with aclosing(self._broker.read(partition, offset, offset + 1, committed=False)) as fetches:
                async for fetched in fetches:
                    key = next((record.key for record in fetched.records), key)
        self._keys[mark] = key

    def _verdict(self, verdict: Verdict) -> Verdict:
        """The commands go if one of them lacks its key, since it would act on a key that nobody has."""
        summary = self._text(verdict.summary)
        if any(self._keys.get(mark) is None for each in verdict.commands for mark in _FLAG.findall(each)):
            remedy = verdict.remedy.partition(verdict.commands[0])[0].rpartition(" To ")[0]
            return replace(verdict, summary=summary, remedy=remedy, commands=())
        commands = tuple(map(self._with_flags, verdict.commands))
        return replace(verdict, summary=summary, remedy=self._with_flags(verdict.remedy), commands=commands)

    def _with_flags(self, text: str) -> str:
        return _FLAG.sub(lambda found: key_flag([self._keys.get(found[1]) or b""]), text)

    def _record(self, record: Unfinished) -> Unfinished:
        return replace(record, key=record.key and self._text(record.key))

    def _text(self, text: str) -> str:
        def shown(found: re.Match[str]) -> str:
            key = key_text(self._keys.get(found[0]))
            return found[0] if key is None else key

        return _MARK.sub(shown, text)
