"""The controls topic, and what its records add up to. It has one partition, so every reader sees one order."""

import logging
from collections.abc import AsyncGenerator, Callable, Iterable
from contextlib import aclosing
from typing import TypeVar

from asyncstreams._broker.brief import write_once
from asyncstreams._broker.protocol import Broker, Incoming, Outgoing, OutOfRange, Partition, TopicSpec
from asyncstreams._formats import Unreadable, controls, names
from asyncstreams._formats.controls import Answer, Place, Record, RetryNow, Skip
from asyncstreams._topics.internal import COMPACTED

R = TypeVar("R", bound=Record)
log = logging.getLogger("asyncstreams")


class Board:
    """The records that are in force, in the order of the topic."""

    def __init__(self, position: int = 0) -> None:
        self.position = position  # The next offset to read.
        self.records: dict[bytes, Record] = {}

    def all(self, kind: type[R]) -> list[R]:
        return [record for record in self.records.values() if isinstance(record, kind)]

    def answers(self, skip: Skip) -> list[Answer]:
        return [answer for answer in self.all(Answer) if answer.skip == skip.id]

    def taken_by(self, skip: Skip) -> Place | None:
        """The first answer that names a record decides."""
        return next((answer.record for answer in self.answers(skip) if answer.record), None)

    def unanswered(self, skip: Skip) -> set[Partition]:
        """The partitions in which the skip may still find its record."""
        asked = {Partition(topic, at) for topic, ends in skip.ends.items() for at, end in enumerate(ends) if end}
        return asked - {Partition(*each) for answer in self.answers(skip) for each in answer.none_in}

    def apply(self, found: Incoming) -> Record | None:
        """Takes the topic's next record, and returns what it says. Raises `Unreadable`."""
        key = found.key or b""
        if found.value is None:
            self.records.pop(key, None)
            return None
        record = controls.decode(found.value)
        if key != controls.key_of(record):
            raise Unreadable("The control has the wrong key, so nothing could lift it.")
        if isinstance(record, Answer):
            self.records.setdefault(key, record)
        elif not isinstance(record, RetryNow):
            self.records[key] = record
        return record


class ControlsTopic:
    def __init__(self, broker: Broker, group: str, wall: Callable[[], int]) -> None:
        self.name = names.controls(group)
        self.spec = TopicSpec(self.name, 1, COMPACTED)
        self._partition = Partition(self.name, 0)
        self._broker = broker
        self._wall = wall

    async def exists(self) -> bool:
        return self.name in await self._broker.topics([self.name])

    async def end(self) -> int:
        return (await self._broker.end_offsets([self._partition], committed=False))[self._partition]

    async def load(self) -> Board:
        board = Board((await self._broker.start_offsets([self._partition]))[self._partition])
        async for _ in self.read(board, await self.end()):
            pass
        return board

    async def read(
        self, board: Board, end: int | None, *, gapless: bool = False
    ) -> AsyncGenerator[list[tuple[bytes, Record | None]], None]:
        """Brings the board up to `end`, or keeps it current for ever. Yields the changes of each fetch.

        A reader that fell behind compaction may have missed a tombstone. If `gapless`, that raises `OutOfRange`.
        """
        async with aclosing(self._broker.read(self._partition, board.position, end)) as batches:
            async for fetched in batches:
                if gapless and fetched.position - board.position != len(fetched.records):
                    raise OutOfRange(f"{self.name} was compacted beyond offset {board.position}.")
                changes = []
                for found in fetched.records:
                    try:
                        changes.append((found.key or b"", board.apply(found)))
                    except Unreadable as error:
                        log.error("Offset %d of %s has no effect here. %s", found.offset, self.name, error)
                board.position = fetched.position
                yield changes

    async def write(self, records: Iterable[Record] = (), *, lift: Iterable[bytes] = ()) -> int:
        """Returns the offset after what was written. `lift` has the keys that get a tombstone."""
        now = self._wall()
        batch: list[Outgoing] = [(controls.key_of(record), controls.encode(record), now, ()) for record in records]
        batch += [(key, None, now, ()) for key in lift]
        return await write_once(self._broker, self._partition, batch)
