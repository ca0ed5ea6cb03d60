"""Moves the leadership of partitions on real Kafka. confluent-kafka has no call to change preferred leaders."""

import struct

from confluent_kafka.admin import AdminClient

from tests.support.outsider import eventually
from tests.support.raw import ask

_ELECT_LEADERS, _ALTER_PARTITION_REASSIGNMENTS = 43, 45
_NO_TAGS = b"\0"


def elect_other_leaders(brokers):
    """Gives each partition, the coordinators' too, to another replica in a clean election. All must be in sync."""
    admin = AdminClient({"bootstrap.servers": brokers, "log_level": 0})

    def partitions():
        topics = admin.list_topics(timeout=10).topics
        return {(name, each.id): each for name, topic in topics.items() for each in topic.partitions.values()}

    orders = {place: _after(each.leader, each.replicas) for place, each in partitions().items()}
    _reassign(brokers, orders)

    def elected():
        ask(brokers, _ELECT_LEADERS, struct.pack(">ii", -1, 10_000))  # The preferred ones, for every partition.
        found = partitions()
        return all(found[place].leader == order[0] for place, order in orders.items())

    eventually(elected)


def live_nodes(broker):
    """The nodes that this one knows not to be fenced. A new client asks no other first."""
    return set(AdminClient({"bootstrap.servers": broker, "log_level": 0}).list_topics(timeout=10).brokers)


def _after(leader, replicas):
    at = replicas.index(leader) + 1 if leader in replicas else 0  # A starved node may just have lost its session.
    return replicas[at:] + replicas[:at]


def _array(items):
    assert len(items) < 127  # Its length then takes one byte.
    return bytes([len(items) + 1]) + b"".join(items)


def _reassign(brokers, orders):
    by_topic = {}
    for (topic, number), order in orders.items():
        replicas = _array([struct.pack(">i", node) for node in order])
        by_topic.setdefault(topic, []).append(struct.pack(">i", number) + replicas + _NO_TAGS)
    topics = [bytes([len(name) + 1]) + name.encode() + _array(each) + _NO_TAGS for name, each in by_topic.items()]
    body = _NO_TAGS + struct.pack(">i", 10_000) + _array(topics) + _NO_TAGS
    (code,) = struct.unpack_from(">9xh", ask(brokers, _ALTER_PARTITION_REASSIGNMENTS, body))
    if code:
        raise RuntimeError(f"Kafka refused the reassignment with error code {code}")
