"""`asyncstreams send`: writes JSON Lines to an app's sources. It reads them with the code of `run --input`."""

import argparse
from collections import defaultdict
from collections.abc import AsyncIterator

from asyncstreams._api.errors import AsyncStreamsError, UsageError
from asyncstreams._broker.protocol import Broker, Outgoing, Partition, Producer
from asyncstreams._cli.daily.reading import partitions_of
from asyncstreams._cli.daily.shell import Output, connected, load
from asyncstreams._cli.exits import CLEAN
from asyncstreams._cli.files.inputs import STDIN, File, Sources, Supply, open_inputs
from asyncstreams._cli.files.lines import BadLine
from asyncstreams._cli.files.records import Records
from asyncstreams._cli.loading import add_app_arguments
from asyncstreams._cli.parser import Commands
from asyncstreams._cli.words import printable
from asyncstreams._codecs import Pending, codec_for, take_apart
from asyncstreams._config.settings import Settings
from asyncstreams._environment import wall
from asyncstreams._observe.text import counted
from asyncstreams._operators.destination import Destination

_STICKY = 64  # So many records with no key go to one partition in a row.


def add_command(subparsers: Commands) -> None:
    about = "Writes JSON Lines to topics that the app reads, with its codecs. The rules are those of `run --input`."
    parser = subparsers.add_parser("send", help="write JSON Lines to a source", description=about)
    parser.add_argument(
        "--input", action="append", metavar="[TOPIC=]FILE", help="may be repeated (default: -, which is standard input)"
    )
    parser.add_argument(
        "--key", action="append", default=[], metavar="[TOPIC=]FIELD", help="the field of each line that is its key"
    )
    add_app_arguments(parser)
    parser.set_defaults(handler=send)


def send(args: argparse.Namespace) -> int:
    plan, settings = load(args)
    supplies = open_inputs(Sources(plan), args.input or [STDIN], args.key)
    supplies.sort(key=lambda supply: supply.entry.kind == "source")  # Tables go first, so that joins find their rows.
    sending = _Sending(settings, supplies)
    try:
        connected(settings, sending.run)
    except KeyboardInterrupt:
        raise AsyncStreamsError(f"Interrupted. {sending.extent()}") from None
    except UsageError:
        raise
    except AsyncStreamsError as error:
        raise AsyncStreamsError(f"{printable(str(error)).removesuffix('.')}. {sending.extent()}") from None
    return CLEAN


class _Sending:
    def __init__(self, settings: Settings, supplies: list[Supply]) -> None:
        self._settings = settings
        self._supplies = supplies
        self._sent = {supply.topic: 0 for supply in supplies}
        self._last = ""  # The last line that was acknowledged.
        self._in_doubt = 0

    async def run(self, broker: Broker) -> None:
        output = Output()
        counts = await broker.topics()
        encoders = []
        for supply in self._supplies:
            size = len(partitions_of(supply.topic, counts, self._settings))
            config = await broker.topic_config(supply.topic)
            encoders.append(_Encoder(supply, Destination(supply.topic, size, config, wall)))
        files = [(encoder, file) for encoder in encoders for file in encoder.supply.files]
        for encoder, file in files:
            await encoder.check(file)
        producer = await broker.producer()
        for encoder, file in files:
            await self._send(producer, encoder, file)
        rows = [{"topic": topic, "sent": count} for topic, count in self._sent.items()]
        await output.show(rows, lambda row: f"Sent {counted(row['sent'], 'record')} to {row['topic']}.")

    def extent(self) -> str:
        """Says how far it has come."""
        count = sum(self._sent.values())
        sent = f"It had sent {counted(count, 'record')}, up to {self._last}." if count else "Nothing was sent."
        if self._in_doubt:
            return f"{sent if count else ''} The next {self._in_doubt:,} may or may not have been written.".lstrip()
        return sent

    async def _send(self, producer: Producer, encoder: "_Encoder", file: File) -> None:
        async for number, batches in encoder.batches(file):
            self._in_doubt = sum(map(len, batches.values()))
            await producer.send(batches)
            self._sent[encoder.supply.topic] += self._in_doubt
            self._in_doubt = 0
            self._last = f"line {number} of {file.name}"


class _Encoder:
    def __init__(self, supply: Supply, destination: Destination) -> None:
        self.supply = supply
        self._destination = destination
        self._records = Records(supply)
        self._json = codec_for(supply.entry.value, supply.topic, as_json=True)
        self._codec = codec_for(supply.entry.value, supply.topic)
        parts = take_apart(supply.entry.value)
        # A line that is in the topic's format already keeps the fields that this app's type does not have.
        self._keeps_lines = parts.serde is None and parts.base is not str

    async def check(self, file: File) -> None:
        """Reads a file through beforehand, so that a bad line leaves none of it sent. A pipe cannot be read twice."""
        if not file.is_pipe:
            start = file.stream.tell()
            async for _ in self.batches(file):
                pass
            file.stream.seek(start)

    async def batches(self, file: File) -> AsyncIterator[tuple[int, dict[Partition, list[Outgoing]]]]:
        """Each comes with the number of its last line. The lines before a bad one come before its error."""
        while lines := await self._records.next_lines(file):
            batches: defaultdict[Partition, list[Outgoing]] = defaultdict(list)
            now, last = wall(), 0
            for number, line in lines:
                try:
                    key, value = await self._records.split(line)
                    output = self._destination.output(key, await self._value(value), now, (), number // _STICKY)
                except ValueError as error:
                    if batches:
                        yield last, batches
                    raise BadLine(file.name, number, str(error)) from None
                batches[output.partition].append((output.key, output.value, now, ()))
                last = number
            yield last, batches

    async def _value(self, line: bytes | None) -> bytes | None:
        while line is not None:
            try:
                value = self._json.decode(line)
                return line if self._keeps_lines else self._codec.encode(value)
            except Pending as pending:
                await pending.wait()
            except Exception as error:
                raise ValueError(f"It does not fit the type, {self._codec.name}: {error}") from None
        return None
