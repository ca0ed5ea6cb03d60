"""`run --from --to`: a run on the in-memory broker, as on files, whose sources are filled from Kafka.

The worker never sees the cluster, so it cannot touch the live group. Records keep their partitions, offsets and
timestamps, and so their ids.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import aclosing

import msgspec

from asyncstreams import _app
from asyncstreams._api.record import Record
from asyncstreams._broker.brief import opened
from asyncstreams._broker.kafka import KafkaBroker
from asyncstreams._broker.protocol import Broker, Outgoing, Partition
from asyncstreams._cli.daily.decoding import Decoder
from asyncstreams._cli.daily.reading import batches, spans, within
from asyncstreams._cli.files.broker import FileBroker
from asyncstreams._cli.files.feeder import read_downstream
from asyncstreams._cli.files.session import Session
from asyncstreams._cli.logs import tell
from asyncstreams._cli.times import END, START, show_time
from asyncstreams._config.settings import Settings
from asyncstreams._formats import names
from asyncstreams._plan import Input, Plan
from asyncstreams._topics.internal import COMPACTED, read_latest
from asyncstreams._topics.layout import Layout


async def run_history(
    plan: Plan, settings: Settings, since: int, until: int, launched: Callable[[_app.Launch], None]
) -> None:
    async with opened(KafkaBroker(settings)) as kafka:
        layout = Layout(plan, settings, await kafka.topics())
        layout.check_sources()
        broker = _HistoryBroker(plan, settings, await kafka.topic_ids(layout.sources))
        await _copy_source_ids(kafka, broker, layout)
        feeders = []
        for topic in dict.fromkeys(layout.sources):
            entry = layout.feeds[topic].input if topic in layout.feeds else broker.sources.named[topic]
            broker.cluster.create_topic(topic, layout.counts[topic])
            # A table needs its earlier rows, and a global table has no time: a live app would see all of it too.
            times = (since if entry.kind == "source" else START, END if entry.kind == "global_table" else until)
            found = await spans(kafka, layout.partitions([topic]), times[0])
            feeders += [_Feeder(kafka, broker, plan, entry, *each, times) for each in found.items()]
        tell(
            f"Running {settings.group} from {show_time(since)} to {show_time(until)} by Kafka's timestamps, with empty "
            "state. Outputs go to standard output, and nothing is written to Kafka. Handlers make their real calls."
        )
        await Session(plan, settings, broker, feeders).run(launched)


async def _copy_source_ids(kafka: Broker, broker: FileBroker, layout: Layout) -> None:
    """They decide the ids of records in a source that was made again."""
    topic = names.source_ids(layout.group)
    if layout.plan.reads_ids and topic in layout.counts:
        broker.cluster.create_topic(topic, 1, COMPACTED)
        for key, value in (await read_latest(kafka, topic)).items():
            broker.cluster.append(Partition(topic, 0), key, value, 0)


class _HistoryBroker(FileBroker):
    as_json = False
    unit = "record"

    def __init__(self, plan: Plan, settings: Settings, ids: Mapping[str, bytes]) -> None:
        super().__init__(plan, settings)
        self._decoder = Decoder(plan, settings)
        self._ids = ids

    async def topic_ids(self, topics: Collection[str]) -> dict[str, bytes]:
        return {topic: self._ids[topic] for topic in topics if topic in self._ids}

    async def _print(self, topic: str, records: Sequence[Outgoing]) -> None:
        rows = [{"topic": topic} | await self._decoder.fields(topic, key, value) for key, value, _, _ in records]
        self.printer.count += len(rows)
        self.printer.write(msgspec.json.Encoder().encode_lines(rows))

    def _is_read_too(self, topic: str) -> bool:
        """What the app wrote to its own sources at the time is in their history already."""
        return False

    def _place_of(self, record: Record[bytes | None, bytes | None]) -> str:
        return f"{record.topic}[{record.partition}]@{record.offset}"


class _Feeder:
    """Fills one partition, never more than a fetch or two ahead of the stages that read it."""

    def __init__(
        self,
        kafka: Broker,
        broker: FileBroker,
        plan: Plan,
        entry: Input,
        partition: Partition,
        span: range,
        times: tuple[int, int],
    ) -> None:
        self.count = 0
        self.is_global = entry.kind == "global_table"
        self._kafka = kafka
        self._broker = broker
        self._partition = partition
        self._span = span
        self._times = times
        self._downstream = [topic for topic in read_downstream(plan, entry) if broker.sources.find(topic) is None]
        broker.cluster.expect_more(partition, not self.is_global)

    async def run(self) -> None:
        async with aclosing(batches(self._kafka, self._partition, self._span.start, self._span.stop)) as reading:
            async for records in reading:
                await self._room()
                for record in within(records, *self._times):
                    copy = (record.key, record.value, record.timestamp, record.headers)
                    self._broker.store(self._partition, [copy], record.offset)
                    self.count += 1
        self.end()
        await self._room()

    def end(self) -> None:
        self._broker.cluster.expect_more(self._partition, False)

    async def _room(self) -> None:
        counts = self._broker.cluster.topics()
        later = [Partition(topic, number) for topic in self._downstream for number in range(counts[topic])]
        await self._broker.until_fetched([self._partition, *later])
