"""`asyncstreams tail`: prints a topic's committed records, decoded."""

import argparse
import asyncio
from collections.abc import Sequence
from contextlib import aclosing, suppress
from dataclasses import dataclass

import msgspec

from asyncstreams._api.errors import UsageError
from asyncstreams._broker.protocol import Broker, Incoming, Partition, Unavailable
from asyncstreams._cli.daily.decoding import Decoder, header_rows
from asyncstreams._cli.daily.reading import batches, partitions_of, spans, within
from asyncstreams._cli.daily.shell import Output, Row, as_text, connected, load, note
from asyncstreams._cli.exits import CLEAN
from asyncstreams._cli.files.printer import nobody_reads
from asyncstreams._cli.loading import add_app_arguments
from asyncstreams._cli.parser import Commands
from asyncstreams._cli.times import END, FORMS, START, iso, stretch
from asyncstreams._config.settings import Settings, positive, topic_name
from asyncstreams._formats.stamps import is_watermark
from asyncstreams._plan import Plan

_LOOK_EVERY = 1.0  # For new partitions, and for a reader that has gone.


def add_command(subparsers: Commands) -> None:
    about = "Prints a topic's committed records, decoded with the app's codecs."
    parser = subparsers.add_parser("tail", help="print a topic's records", description=about)
    parser.add_argument("--topic", help="(default: the app's only sink)")
    parser.add_argument("--from", dest="since", metavar="TIME", help=f"{FORMS} (default: start)")
    parser.add_argument("--to", dest="until", metavar="TIME", help="leave out the records from that time on")
    parser.add_argument("--key", action="append", default=[], help="only this key; may be repeated")
    parser.add_argument("--follow", action="store_true", help="wait for more records, as --from end and now do")
    parser.add_argument("--limit", metavar="N", help="exit after N records")
    add_app_arguments(parser)
    parser.set_defaults(handler=tail)


@dataclass(frozen=True)
class _Wanted:
    topic: str
    since: int
    until: int
    keys: list[str]
    follow: bool
    limit: int | None


def tail(args: argparse.Namespace) -> int:
    since, until = stretch(args.since, args.until)
    follow = args.follow or args.since in ("end", "now")
    if follow and args.until:
        raise UsageError("A tail that follows has no end. Leave out --to, or give an earlier --from and no --follow.")
    limit = None if args.limit is None else positive(args.limit, "--limit")
    plan, settings = load(args)
    wanted = _Wanted(_topic(args.topic, plan), since, until, args.key, follow, limit)
    try:
        connected(settings, lambda broker: _Tail(broker, plan, settings, wanted).run())
    except KeyboardInterrupt:
        if not follow:
            raise
    return CLEAN


def _topic(given: str | None, plan: Plan) -> str:
    if given is not None:
        return topic_name(given, "--topic")
    if len(plan.sinks) != 1:
        raise UsageError(f"Say which topic to print, with --topic. The app's sinks: {', '.join(plan.sinks) or 'none'}.")
    return plan.sinks[0]


class _Tail:
    def __init__(self, broker: Broker, plan: Plan, settings: Settings, wanted: _Wanted) -> None:
        self._broker = broker
        self._settings = settings
        self._wanted = wanted
        self._decoder = Decoder(plan, settings)
        self._output = Output()
        self._printing = asyncio.Lock()
        self._count = 0

    async def run(self) -> None:
        wanted = self._wanted
        partitions = partitions_of(wanted.topic, await self._broker.topics(), self._settings)
        found = await spans(self._broker, partitions, wanted.since)
        if wanted.follow:
            note(f"Following {wanted.topic}. Ctrl-C ends it.")
            return await self._follow({partition: span.start for partition, span in found.items()})
        for partition, span in found.items():
            if self._count != wanted.limit:
                await self._print(partition, span.start, span.stop)
        if not self._count:
            note(f"{wanted.topic} has no {'such ' if wanted.keys or any(found.values()) else ''}records to show.")
        return None

    async def _follow(self, starts: dict[Partition, int]) -> None:
        topic = self._wanted.topic
        readers = [asyncio.create_task(self._print(partition, start, None)) for partition, start in starts.items()]
        try:
            while not nobody_reads():
                done, _ = await asyncio.wait(readers, timeout=_LOOK_EVERY, return_when=asyncio.FIRST_COMPLETED)
                if done:
                    return done.pop().result()
                with suppress(Unavailable):
                    count = len(partitions_of(topic, await self._broker.topics([topic]), self._settings))
                    added = [Partition(topic, number) for number in range(len(readers), count)]
                    readers += [asyncio.create_task(self._print(partition, 0, None)) for partition in added]
        finally:
            for reader in readers:
                reader.cancel()
            await asyncio.gather(*readers, return_exceptions=True)

    async def _print(self, partition: Partition, start: int, end: int | None) -> None:
        """Returns at the end, or at the limit."""
        limit = self._wanted.limit
        async with aclosing(batches(self._broker, partition, start, end)) as reading:
            async for records in reading:
                async with self._printing:
                    rows = await self._rows(partition, records)
                    rows = rows if limit is None else rows[: limit - self._count]
                    await self._output.show(rows, _readable)
                    self._count += len(rows)
                if self._count == limit:
                    return

    async def _rows(self, partition: Partition, records: Sequence[Incoming]) -> list[Row]:
        wanted, rows = self._wanted, []
        has_watermarks = partition.topic in self._decoder.repartitions
        for record in within(records, START if wanted.since == END else wanted.since, wanted.until):
            if has_watermarks and is_watermark(record):
                continue
            key = await self._decoder.key(partition.topic, record.key)
            if wanted.keys and not any(_is_key(key["key"], text) for text in wanted.keys):
                continue
            place = {"topic": partition.topic, "partition": partition.number, "offset": record.offset}
            value = await self._decoder.value(partition.topic, record.value)
            headers = {"headers": header_rows(record.headers)}
            rows.append(place | {"time": iso(record.timestamp)} | key | value | headers)
        return rows


def _is_key(shown: object, text: str) -> bool:
    """A key that is shown as a string is typed without its quotes, and any other as JSON."""
    key = msgspec.json.decode(as_text(shown))
    if isinstance(key, str):
        return key == text
    try:
        return bool(key == msgspec.json.decode(text))
    except (ValueError, msgspec.DecodeError):
        return False


def _readable(row: Row) -> str:
    parts = [row["time"] or "no time", f"[{row['partition']}]@{row['offset']}"]
    parts += [as_text(row["key"]), as_text(row["value"])]
    parts += [f"{name}={as_text(value)}" for name, value in row["headers"]]
    parts += [f"(bad {field}. {row[f'{field}_error']})" for field in ("key", "value") if f"{field}_error" in row]
    return "  ".join(parts)
