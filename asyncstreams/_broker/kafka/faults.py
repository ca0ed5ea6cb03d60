"""Sorts aiokafka's exceptions into the protocol's, in words that say what to do."""

from collections.abc import Iterator

from aiokafka import errors

from asyncstreams._broker.kafka import codes
from asyncstreams._broker.protocol import Fenced, MetadataTooLarge, Refused, Unavailable

_REFUSALS = {
    "CLUSTER_AUTHORIZATION_FAILED": (
        "an ACL is missing. Allow Write on the topics that the app writes to. Kafka before 2.8 also needs "
        "IdempotentWrite on the cluster, and MSK with IAM needs kafka-cluster:WriteDataIdempotently"
    ),
    "FENCED_INSTANCE_ID": "another running worker has the same instance_id. Give each its own",
    "GROUP_MAX_SIZE_REACHED": "the group is at the broker's group.max.size. Run fewer workers, or raise it",
    "INCONSISTENT_GROUP_PROTOCOL": "consumers of another kind are in this group. Choose another group",
    "INVALID_RECORD": "the topic does not take one of the records. A compacted topic needs a key on each",
    "INVALID_SESSION_TIMEOUT": (
        "session_timeout is outside the broker's group.min.session.timeout.ms and group.max.session.timeout.ms"
    ),
    "INVALID_TIMESTAMP": "a timestamp is outside the range that the topic's message.timestamp settings allow",
    "INVALID_TRANSACTION_TIMEOUT": "three times commit_interval is above the broker's transaction.max.timeout.ms",
    "MESSAGE_TOO_LARGE": "a record is larger than the topic's max.message.bytes",
    "NON_EMPTY_GROUP": "the group has members. Stop its workers first",
    "RECORD_LIST_TOO_LARGE": "a batch is larger than the topic's segment.bytes",
    "TOPIC_DELETION_DISABLED": "the broker's delete.topic.enable is false",
    "UNSUPPORTED_COMPRESSION_TYPE": "this broker does not offer the compression type. zstd needs Kafka 2.1 or later",
}


def causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def describe(error: BaseException) -> str:
    if isinstance(error, errors.BrokerResponseError):
        details = "".join(f" ({str(detail).rstrip('.')})" for detail in error.args if detail)
        return codes.name(error.errno) + details
    return str(error) if isinstance(error, errors.KafkaError | Unavailable) else f"{type(error).__name__}: {error}"


def translate(error: BaseException, doing: str, topic_acl: str = "Describe") -> BaseException:
    """What to raise for an `error` met while trying to `doing`. Those that are not aiokafka's stay as they are.

    `topic_acl` is the operation that the attempt needs on its topics.
    """
    if not isinstance(error, errors.KafkaError | OSError | AssertionError):  # aiokafka checks its state by assert.
        return error
    # aiokafka's background tasks hide the broker's answer behind a bare KafkaError.
    lasting = next(filter(None, (_lasting(cause, topic_acl) for cause in causes(error))), None)
    kind, reason = lasting or (Unavailable, describe(list(causes(error))[-1]))
    translated = kind(f"Cannot {doing}: {reason}.")
    translated.__cause__ = error
    return translated


def _lasting(error: BaseException, topic_acl: str) -> tuple[type[Exception], str] | None:
    code = error.errno if isinstance(error, errors.BrokerResponseError) else None
    sort = codes.Sort.PASSING if code is None else codes.sort(code)
    if sort is codes.Sort.FENCED:
        return Fenced, "another producer has taken the transactional id, or the transaction timed out"
    if isinstance(error, errors.CommitFailedError):
        return Fenced, "the group has rebalanced"
    if isinstance(error, errors.OffsetMetadataTooLargeError | errors.InvalidCommitOffsetSizeError):
        return MetadataTooLarge, "the metadata is larger than the broker's offset.metadata.max.bytes"
    if isinstance(error, errors.TopicAuthorizationFailedError):
        return Refused, f"an ACL is missing. Allow {topic_acl} on topic{_named(error)}"
    if isinstance(error, errors.GroupAuthorizationFailedError):
        return Refused, f"an ACL is missing. Allow Read on group{_named(error)}"
    if isinstance(error, errors.TransactionalIdAuthorizationFailed):
        return Refused, f"an ACL is missing. Allow Write on transactional id{_named(error)}"
    if code is not None and sort is codes.Sort.LASTING:
        return Refused, _REFUSALS.get(codes.name(code)) or describe(error)
    if isinstance(error, errors.IncompatibleBrokerVersion):
        return Refused, f"{error.args[0]}. Use a broker that asyncstreams supports"
    return (Refused, describe(error)) if isinstance(error, errors.UnsupportedCodecError) else None


def _named(error: BaseException) -> str:
    names = error.args[0] if error.args else ()
    return f" {names}" if isinstance(names, str) else ",".join(f" {name}" for name in sorted(names))
