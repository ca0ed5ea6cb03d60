"""Kafka as another program sees it. Records and offsets go through librdkafka, which the product does not use."""

import asyncio
import time
import uuid

from aiokafka import errors
from aiokafka.admin import AIOKafkaAdminClient
from aiokafka.coordinator.protocol import ConsumerProtocolMemberAssignment
from aiokafka.protocol.fetch import FetchRequest
from confluent_kafka import Consumer, IsolationLevel, KafkaError, KafkaException, Producer, TopicPartition
from confluent_kafka.admin import AdminClient, ConfigResource, NewPartitions, NewTopic, OffsetSpec

PATIENCE = 60


def eventually(condition, timeout=PATIENCE, pace=0.2):
    """Returns the condition's first true result. A broker that cannot answer yet counts as false."""
    deadline, pause = time.monotonic() + timeout, 0.01
    while True:
        try:
            if found := condition():
                return found
        except (KafkaException, errors.KafkaError) as error:
            found = error
        if time.monotonic() > deadline:
            code = condition.__code__
            raise TimeoutError(f"{code.co_filename}:{code.co_firstlineno} still gives {found!r} after {timeout:.0f} s")
        time.sleep(pause := min(pause * 1.5, pace))


class Outsider:
    """Every method blocks. Offsets come as lists, by partition."""

    def __init__(self, brokers):
        self.brokers = brokers
        self._config = {"bootstrap.servers": brokers, "log_level": 0, "reconnect.backoff.max.ms": 500}
        self._admin = AdminClient(self._config)
        self._producers, self._consumers = {}, {}

    def topics(self):
        return {name: len(each.partitions) for name, each in self._admin.list_topics(timeout=10).topics.items()}

    def is_replicated(self):
        """Whether every replica of every partition is in sync."""
        topics = self._admin.list_topics(timeout=10).topics.values()
        return all(len(each.isrs) == len(each.replicas) for topic in topics for each in topic.partitions.values())

    def create(self, topic, partitions=1, config=None):
        _results(self._admin.create_topics([NewTopic(topic, partitions, config=config or {})]))
        eventually(lambda: len(self.ends(topic)) == partitions)

    def grow(self, topic, partitions):
        _results(self._admin.create_partitions([NewPartitions(topic, partitions)]))
        eventually(lambda: len(self.ends(topic)) == partitions)
        self._producers.clear()

    def delete(self, topic):
        _results(self._admin.delete_topics([topic]))
        eventually(lambda: topic not in self.topics())
        self._producers.clear()

    def trim(self, topic, offset, partition=0):
        _results(self._admin.delete_records([TopicPartition(topic, partition, offset)]))

    def config(self, topic):
        (entries,) = _results(self._admin.describe_configs([ConfigResource("topic", topic)]))
        return {name: entry.value for name, entry in entries.items()}

    def starts(self, topic):
        return self._offsets(topic, OffsetSpec.earliest())

    def ends(self, topic):
        return self._offsets(topic, OffsetSpec.latest())

    def is_settled(self, topic):
        """Whether no transaction is open in the topic."""
        return self.ends(topic) == self._offsets(topic, OffsetSpec.latest(), IsolationLevel.READ_COMMITTED)

    def committed(self, group, topic):
        """None where nothing is committed."""
        found = self._consumer(group).committed(self._partitions(topic), timeout=10)
        return [each.offset if each.offset >= 0 else None for each in found]

    def metadata(self, group, topic, partition=0):
        found = self._ask(lambda admin: admin.list_consumer_group_offsets(group))
        return found[topic, partition].metadata if (topic, partition) in found else ""

    def has_finished(self, group, topic):
        ends = self.ends(topic)
        return bool(ends) and [offset or 0 for offset in self.committed(group, topic)] == ends

    def commit(self, group, topic, offset, metadata="", partition=0):
        """Sets an offset, as an operator does while the group is empty."""
        offsets = [TopicPartition(topic, partition, offset, metadata)]
        eventually(lambda: not self._consumer(group).commit(offsets=offsets, asynchronous=False)[0].error)

    def assignments(self, group):
        """Each member's partitions. There are none while the group is rebalancing."""
        (response,) = self._ask(lambda admin: admin.describe_consumer_groups([group]))
        _, _, state, _, _, members, *_ = response.groups[0]
        shares = [member[-1] for member in members if state == "Stable"]
        return [set(ConsumerProtocolMemberAssignment.decode(share).partitions()) for share in shares]

    def close(self):
        for consumer in self._consumers.values():
            consumer.close()

    def producer(self, **config):
        """Underscores in `config` stand for dots."""
        usual = {"partitioner": "murmur2_random", "enable.idempotence": True, "message.max.bytes": 4 << 20}
        return Producer(self._config | usual | {name.replace("_", "."): value for name, value in config.items()})

    def send(self, topic, records, partition=-1, **config):
        """Writes pairs of key and value, and returns each one's partition and offset."""
        if (which := tuple(config.items())) not in self._producers:
            self._producers[which] = self.producer(**config)
        producer, places, errors = self._producers[which], {}, []

        def delivered(index):
            def note(error, message):
                places[index] = (message.partition(), message.offset())
                errors.extend([error] if error else [])

            return note

        for index, (key, value) in enumerate(records):
            producer.produce(topic, value, key, partition, on_delivery=delivered(index))
            if index % 50_000 == 49_999:
                producer.flush()
        if producer.flush(2 * PATIENCE) or errors:
            raise RuntimeError(f"{topic} did not take every record: {errors[:1]}")
        return [places[index] for index in range(len(places))]

    def scan(self, topic, isolation="read_committed"):
        """Yields each record up to the topic's end. Those of one partition come in order."""
        unread = {each.partition for each in self._partitions(topic)}
        reading = {"isolation.level": isolation, "enable.partition.eof": True, "fetch.wait.max.ms": 10}
        consumer = Consumer(self._config | reading | {"group.id": uuid.uuid4().hex, "enable.auto.commit": False})
        try:
            consumer.assign([TopicPartition(topic, number, -2) for number in unread])
            heard = time.monotonic()
            while unread:
                for message in consumer.consume(10_000, 0.02):
                    heard = time.monotonic()
                    if not message.error():
                        yield message
                    elif message.error().code() == KafkaError._PARTITION_EOF:
                        unread.discard(message.partition())
                if time.monotonic() > heard + PATIENCE:
                    raise TimeoutError(f"Partitions {unread} of {topic} never reached their end")
        finally:
            consumer.close()

    def read(self, topic, isolation="read_committed"):
        return list(self.scan(topic, isolation))

    def codecs(self, topic):
        """The compression of the first batches in partition 0, as the broker keeps them."""

        async def fetch(admin):
            leader = (await admin.describe_topics([topic]))[0]["partitions"][0]["leader"]
            request = FetchRequest(0, 0, 1 << 20, 0, [(topic, [(0, 0, 1 << 20)])])
            return (await admin._client.send(leader, request)).topics[0][1][0][-1]

        data, found = self._ask(fetch), set()
        while len(data) > 22:
            found.add([None, "gzip", "snappy", "lz4", "zstd"][data[22] & 7])
            data = data[12 + int.from_bytes(data[8:12]) :]
        return found

    def _consumer(self, group):
        if group not in self._consumers:
            self._consumers[group] = Consumer(self._config | {"group.id": group, "isolation.level": "read_uncommitted"})
        return self._consumers[group]

    def _ask(self, request):
        """librdkafka's admin calls about groups can crash the process, and it reads past the end of metadata."""

        async def ask():
            admin = AIOKafkaAdminClient(bootstrap_servers=self.brokers)
            try:
                await admin.start()
                return await request(admin)
            finally:
                await admin.close()

        return asyncio.run(ask())

    def _partitions(self, topic):
        found = self._admin.list_topics(topic, timeout=10).topics[topic].partitions
        return [TopicPartition(topic, number) for number in sorted(found)]

    def _offsets(self, topic, which, isolation=IsolationLevel.READ_UNCOMMITTED):
        if not (partitions := self._partitions(topic)):
            return []
        found = self._admin.list_offsets(
            dict.fromkeys(partitions, which), isolation_level=isolation, request_timeout=10
        )
        return [found[partition].result().offset for partition in partitions]


def _results(futures):
    return [future.result() for future in futures.values()]
