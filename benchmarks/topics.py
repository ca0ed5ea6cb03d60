"""The benchmark's own use of Kafka: it makes topics, fills inputs and reads outputs back."""

import random
import secrets
import time
from array import array
from collections.abc import Iterator, Sequence
from itertools import count
from typing import Any

from confluent_kafka import (
    Consumer,
    ConsumerGroupTopicPartitions,
    KafkaError,
    KafkaException,
    Message,
    Producer,
    TopicPartition,
)
from confluent_kafka.admin import AdminClient, OffsetSpec
from confluent_kafka.cimpl import NewTopic

from benchmarks.errors import Failure
from benchmarks.workloads import DRAWS, Input

TIMEOUT = 60
CHUNK = 50_000


class Broker:
    def __init__(self, address: str) -> None:
        self.address = address
        self.prefix = f"benchmark-{secrets.token_hex(4)}"
        self._serials = count()
        self._config: dict[str, Any] = {"bootstrap.servers": address, "log_level": 2}
        self._admin = AdminClient(self._config)
        self.producer = Producer(
            self._config | {"enable.idempotence": True, "batch.size": 256 << 10, "delivery.report.only.error": True}
        )
        try:
            self._admin.list_topics(timeout=10)
        except KafkaException as error:
            raise Failure("cannot reach the broker", f"Check --brokers: {address} gave {error}") from None

    def new_name(self) -> str:
        return f"{self.prefix}-{next(self._serials):04d}"

    def create(self, topic: str, partitions: int) -> None:
        config = {"message.timestamp.type": "LogAppendTime", "file.delete.delay.ms": "0"}
        self._admin.create_topics([NewTopic(topic, partitions, config=config)])[topic].result(TIMEOUT)
        deadline = time.monotonic() + TIMEOUT
        while not self._is_served(topic, partitions):
            if time.monotonic() > deadline:
                raise Failure("a new topic got no leader")
            time.sleep(0.02)

    def _is_served(self, topic: str, partitions: int) -> bool:
        # Asked about one topic too early, the client would remember it as missing.
        if topic not in self._admin.list_topics(timeout=TIMEOUT).topics:
            return False
        try:
            self.length(topic, partitions)
        except KafkaException:
            return False
        return True

    def delete(self, name: str) -> None:
        """Deletes every topic with `name` in it, and so the changelogs that contenders name after their group."""
        if topics := [topic for topic in self._admin.list_topics(timeout=TIMEOUT).topics if name in topic]:
            for deletion in self._admin.delete_topics(topics).values():
                error = deletion.exception(TIMEOUT)
                if error and error.args[0].code() != KafkaError.UNKNOWN_TOPIC_OR_PART:
                    raise error

    def length(self, topic: str, partitions: int) -> int:
        wanted = {TopicPartition(topic, partition): OffsetSpec.latest() for partition in range(partitions)}
        return sum(end.result(TIMEOUT).offset for end in self._admin.list_offsets(wanted).values())

    def committed(self, group: str, topic: str, partitions: int) -> list[int]:
        wanted = ConsumerGroupTopicPartitions(group, [TopicPartition(topic, each) for each in range(partitions)])
        found = self._admin.list_consumer_group_offsets([wanted])[group].result(TIMEOUT).topic_partitions
        return [max(0, each.offset) for each in sorted(found, key=lambda each: each.partition)]

    def read(self, topic: str, partitions: int, isolation: str = "read_committed") -> Iterator[list[Any]]:
        settings = {"group.id": self.prefix, "enable.auto.commit": False, "isolation.level": isolation}
        tuning = {"enable.partition.eof": True, "fetch.wait.max.ms": 10, "fetch.queue.backoff.ms": 5}
        consumer = Consumer(self._config | settings | tuning)
        try:
            consumer.assign([TopicPartition(topic, partition, 0) for partition in range(partitions)])
            unread, deadline = set(range(partitions)), time.monotonic() + TIMEOUT
            while unread:
                if messages := consumer.consume(10_000, timeout=0.05):
                    deadline = time.monotonic() + TIMEOUT
                    yield _without_events(messages, unread)
                elif time.monotonic() > deadline:
                    raise Failure("its output could not be read")
        finally:
            consumer.close()


def _without_events(messages: list[Message], unread: set[int]) -> list[Message]:
    records = [message for message in messages if not message.error()]
    if len(records) < len(messages):
        for message in messages:
            if error := message.error():
                if error.code() != KafkaError._PARTITION_EOF:
                    raise KafkaException(error)
                unread.discard(message.partition() or 0)
    return records


class Feed:
    """An input topic, and the memory of what was written to it."""

    def __init__(self, broker: Broker, shape: Input) -> None:
        self.shape = shape
        self.topic = broker.new_name()
        self.records = 0
        self.sent = array("I", [0]) * ((shape.keys or 0) + shape.idle_keys)
        self._keys_by_partition = [array("I") for _ in range(shape.partitions)]
        self._broker = broker
        self._random = random.Random(0)
        broker.create(self.topic, shape.partitions)

    def fill(self, records: int) -> None:
        """Grows the topic to that many records."""
        if self.shape.idle_keys and not self.records:
            self.add_keys(range(len(self.sent) - self.shape.idle_keys, len(self.sent)))
            self._broker.producer.flush()
        while self.records < records:
            self.add(min(CHUNK, records - self.records))
            self._broker.producer.flush()
        if self._broker.length(self.topic, self.shape.partitions) != self.records:
            raise Failure("the broker did not take the whole input")

    def add(self, records: int) -> None:
        if self.shape.keys:
            self.add_keys(self._random.choices(range(self.shape.keys), k=records))
        else:
            self.sent.extend([0] * records)
            self.add_keys(range(len(self.sent) - records, len(self.sent)))

    def add_keys(self, keys: Sequence[int]) -> None:
        draws = self._random.choices(range(DRAWS), k=len(keys))
        if not self.records:
            draws[0] = DRAWS
        produce, sent, placed = self._broker.producer.produce, self.sent, self._keys_by_partition
        topic, partitions, width = self.topic, self.shape.partitions, self.shape.value_bytes - 2
        for serial, key, draw in zip(count(self.records), keys, draws):
            value = b'{"id":%d,"n":%d,"draw":%d,"pad":"' % (serial, sent[key], draw)
            produce(topic, value.ljust(width, b"x") + b'"}', b"%08d" % key, key % partitions)
            sent[key] += 1
            placed[key % partitions].append(key)
        self.records += len(keys)

    def below(self, offsets: Sequence[int]) -> Sequence[int]:
        """How many records of each key lie below the given offset of their partition."""
        if sum(offsets) == self.records:
            return self.sent
        counts = [0] * len(self.sent)
        for keys, offset in zip(self._keys_by_partition, offsets, strict=True):
            for key in keys[:offset]:
                counts[key] += 1
        return counts
