"""Sorts aiokafka's exceptions into the protocol's, in words that say what to do."""

from collections.abc import Iterator

from aiokafka import errors

from asyncstreams._broker.protocol import Fenced, MetadataTooLarge, Refused, Unavailable

_FENCED = (
    errors.ProducerFenced,
    errors.InvalidProducerEpoch,
    errors.InvalidProducerIdMapping,
    errors.InvalidTxnState,
)
_REFUSALS: dict[type, str] = {
    errors.ClusterAuthorizationFailedError: "an ACL is missing. Allow Write on the topics that the app writes to",
    errors.FencedInstanceIdError: "another running worker has the same instance_id. Give each its own",
    errors.InconsistentGroupProtocolError: "consumers of another kind are in this group. Choose another group",
    errors.InvalidSessionTimeoutError: (
        "session_timeout is outside the broker's group.min.session.timeout.ms and group.max.session.timeout.ms"
    ),
    errors.InvalidTransactionTimeout: "three times commit_interval is above the broker's transaction.max.timeout.ms",
    errors.InvalidTimestampError: "a timestamp is outside the range that the topic's message.timestamp settings allow",
    errors.MessageSizeTooLargeError: "a record is larger than the topic's max.message.bytes",
    errors.RecordListTooLargeError: "a batch is larger than the topic's segment.bytes",
    errors.NonEmptyGroup: "the group has members. Stop its workers first",
}
_SELF_EXPLAINING = (
    errors.CorruptRecordException,
    errors.IncompatibleBrokerVersion,
    errors.InvalidConfigurationError,
    errors.InvalidGroupIdError,
    errors.InvalidPartitionsError,
    errors.InvalidReplicationFactorError,
    errors.InvalidRequestError,
    errors.InvalidTopicError,
    errors.OffsetOutOfRangeError,
    errors.PolicyViolationError,
    errors.UnsupportedCodecError,
    errors.UnsupportedForMessageFormatError,
    errors.UnsupportedVersionError,
)


def causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def describe(error: BaseException) -> str:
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
    if isinstance(error, _FENCED):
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
    if type(error) in _REFUSALS:
        return Refused, _REFUSALS[type(error)]
    return (Refused, str(error).rstrip(".")) if isinstance(error, _SELF_EXPLAINING) else None


def _named(error: BaseException) -> str:
    names = error.args[0] if error.args else ()
    return f" {names}" if isinstance(names, str) else ",".join(f" {name}" for name in sorted(names))
