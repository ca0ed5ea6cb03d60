"""The benchmark's own use of Kafka: it makes topics, and reads outputs back."""

import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager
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

TIMEOUT = 60


@contextmanager
def client_errors_as_failures() -> Iterator[None]:
    try:
        yield
    except KafkaException as error:
        raise Failure("the benchmark's own Kafka client failed", str(error)) from None


class Broker:
    def __init__(self, address: str, description: str = "a broker that was already running") -> None:
        self.address = address
        self.description = description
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

    def advertised(self) -> str:
        """The nodes as Kafka names them. A proxy must know them so, or clients would get past it."""
        nodes = self._admin.list_topics(timeout=TIMEOUT).brokers.values()
        return ",".join(f"{node.host}:{node.port}" for node in nodes)

    def new_name(self) -> str:
        return f"{self.prefix}-{next(self._serials):04d}"

    def create(self, topic: str, partitions: int) -> None:
        config = {"message.timestamp.type": "LogAppendTime", "file.delete.delay.ms": "0", "retention.ms": "-1"}
        self._admin.create_topics([NewTopic(topic, partitions, config=config)])[topic].result(TIMEOUT)
        deadline = time.monotonic() + TIMEOUT
        while not self._is_served(topic, partitions):
            if time.monotonic() > deadline:
                raise Failure("a new topic got no leader")
            time.sleep(0.02)

    def topics(self, name: str) -> list[str]:
        """The topics with `name` in them. Asked about one topic too early, the client would remember it as missing."""
        return [topic for topic in self._admin.list_topics(timeout=TIMEOUT).topics if name in topic]

    def _is_served(self, topic: str, partitions: int) -> bool:
        if topic not in self.topics(topic):
            return False
        try:
            self.length(topic, partitions)
        except KafkaException:
            return False
        return True

    def delete(self, name: str) -> None:
        """Deletes every topic with `name` in it, and so the changelogs that contenders name after their group."""
        if topics := self.topics(name):
            for deletion in self._admin.delete_topics(topics).values():
                error = deletion.exception(TIMEOUT)
                if error and error.args[0].code() != KafkaError.UNKNOWN_TOPIC_OR_PART:
                    raise error

    def length(self, topic: str, partitions: int) -> int:
        wanted = {TopicPartition(topic, partition): OffsetSpec.latest() for partition in range(partitions)}
        return sum(end.result(TIMEOUT).offset for end in self._admin.list_offsets(wanted).values())

    def total_length(self, name: str) -> int:
        """Of all the topics with `name` in them."""
        topics = self._admin.list_topics(timeout=TIMEOUT).topics
        return sum(self.length(topic, len(about.partitions)) for topic, about in topics.items() if name in topic)

    def committed(self, group: str, topic: str, partitions: int) -> list[int]:
        wanted = ConsumerGroupTopicPartitions(group, [TopicPartition(topic, each) for each in range(partitions)])
        found = self._admin.list_consumer_group_offsets([wanted])[group].result(TIMEOUT).topic_partitions
        return [max(0, each.offset) for each in sorted(found, key=lambda each: each.partition)]

    def consumer(self, topic: str, partitions: int, isolation: str = "read_committed") -> Consumer:
        """Reads the whole topic from its start, and reports the end of each partition."""
        settings = {"group.id": self.prefix, "enable.auto.commit": False, "isolation.level": isolation}
        tuning = {"enable.partition.eof": True, "fetch.wait.max.ms": 10, "fetch.queue.backoff.ms": 5}
        consumer = Consumer(self._config | settings | tuning)
        consumer.assign([TopicPartition(topic, partition, 0) for partition in range(partitions)])
        return consumer

    def read(self, topic: str, partitions: int, isolation: str = "read_committed") -> Iterator[list[Any]]:
        consumer = self.consumer(topic, partitions, isolation)
        try:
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
