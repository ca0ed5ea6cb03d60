"""One aiokafka consumer's life in the group, with the parts of its coordinator that cannot stay as they are.

- The broker starts a rebalance for a follower's join only if its metadata has changed, so each join is numbered.
- aiokafka's `subscribe` ends the assignment at once, and with it the commit in `revoked`. So it is called once, and
  later topics are swapped in at the next join.
- Its commit is shielded and retried under whatever generation is current, even the -1 of a dropped member, which
  an empty group accepts. Ours is sent only under the generation that was assigned, and stops when cancelled.
- Its heartbeat leaves out the instance id, so two workers with one id would evict each other forever.
"""

import asyncio
import struct
import zlib
from collections.abc import Collection
from typing import Any, Protocol

from aiokafka import ConsumerRebalanceListener, errors
from aiokafka.coordinator.protocol import ConsumerProtocolMemberAssignment, ConsumerProtocolMemberMetadata
from aiokafka.protocol.api import Request, RequestStruct
from aiokafka.protocol.group import HeartbeatRequest, HeartbeatResponse_v1, JoinGroupRequest
from aiokafka.protocol.types import Int32, Schema, String

from asyncstreams._broker.kafka import codes
from asyncstreams._broker.kafka.calls import Backoff, end
from asyncstreams._broker.kafka.connection import Unanswered
from asyncstreams._broker.kafka.faults import describe
from asyncstreams._broker.kafka.fetching import Fetching
from asyncstreams._broker.kafka.wire import by_topic
from asyncstreams._broker.protocol import Partition, Share

# Leads the member's data in both directions: the number of the join going up, a digest of its topics coming down.
_PREFIX = struct.Struct(">I")
_MOVED_ON = (errors.UnknownMemberIdError, errors.IllegalGenerationError, errors.RebalanceInProgressError)


class Events(Protocol):
    def joining(self) -> tuple[frozenset[str], bytes]: ...
    def leading(self, members: dict[str, bytes], counts: dict[str, int]) -> dict[str, Share]: ...
    async def revoking(self) -> None: ...
    def dropped(self) -> None: ...
    def reassigning(self) -> None: ...
    def joined(self, share: Share, member_id: str, generation: int) -> None: ...
    def troubled(self, error: BaseException) -> None: ...


class Membership(ConsumerRebalanceListener):  # type: ignore[misc]
    """aiokafka's listener and assignor both."""

    name = "asyncstreams"
    fetching: Fetching

    def __init__(self, events: Events) -> None:
        self._events = events
        self._coordinator: Any = None
        self._joins = 0
        self._generation = 0  # Of the last join that was answered.
        self._topics: frozenset[str] = frozenset()
        self._share: Share | None = None
        self._identity: tuple[str, int] | None = None  # The member id and generation that may commit.

    def join(self, topics: Collection[str]) -> None:
        """Joins through the started `fetching`."""
        inner = self.fetching.inner
        self._coordinator = coordinator = inner._coordinator
        coordinator.commit_offsets = self._commit
        coordinator._perform_assignment = self._lead
        coordinator._assignors = (self,)
        inner._subscription.abort_waiters = self._events.troubled
        push_error, send = coordinator._push_error_to_user, coordinator._send_req
        complete_join = coordinator._on_join_complete
        reset_generation = coordinator.reset_generation

        def receive_share(generation: int, member_id: str, protocol: str, data: bytes) -> Any:
            self._events.reassigning()
            self._decode(data)
            return complete_join(generation, member_id, protocol, data)

        def start_over() -> None:
            reset_generation()
            self._events.dropped()

        def report(error: Exception) -> Any:
            self._events.troubled(error)  # aiokafka passes on a copy, which has lost its cause.
            return push_error(error)

        async def send_and_check(request: Any) -> Any:
            if isinstance(request, HeartbeatRequest) and coordinator._group_instance_id is not None:
                request = _StaticHeartbeat(coordinator)
            answer = await send(request)
            code = getattr(answer, "error_code", 0)
            if code not in errors.kafka_errors:  # aiokafka would call it UnknownError.
                self._events.troubled(codes.error(code, coordinator.group_id))
            if isinstance(request, JoinGroupRequest) and not code:
                self._note_join(answer.generation_id)
            return answer

        coordinator._on_join_complete = receive_share
        coordinator.reset_generation = start_over
        coordinator._push_error_to_user = report
        coordinator._send_req = send_and_check
        self.fetching.link.follow_metadata()
        self.fetching.made.subscribe(sorted(topics) or ["-"], listener=self)  # It rejects an empty list.

    def rejoin(self) -> None:
        if self._coordinator is not None:
            self._coordinator.request_rejoin()

    def give_up(self) -> None:
        """No commit is sent from now until the next assignment."""
        self._identity = None

    async def confirm(self) -> bool:
        identity, backoff = self._identity, Backoff()
        while self._stands(identity):
            await self._coordinator.ensure_coordinator_known()
            if self._stands(identity) and await self._coordinator._do_heartbeat():
                return self._stands(identity) and not self._coordinator._rejoin_needed_fut.done()
            await backoff.wait()
        return False

    async def leave(self) -> None:
        self.give_up()
        try:
            if (coordinator := self._coordinator) is not None:
                await end(coordinator._coordination_task, coordinator._heartbeat_task)
                # The goodbye must not queue behind a join, and is owed even if the first join never finished.
                link = self.fetching.link
                if any(connection.load for connection in link.pool.connections(link)):
                    link.pool.close(link)
                if coordinator.member_id:
                    coordinator.generation = max(coordinator.generation, 1)
        finally:
            await self.fetching.close()

    # What aiokafka calls, in the order of a rebalance.

    async def on_partitions_revoked(self, revoked: object) -> None:
        await self._events.revoking()

    def metadata(self, topics: object) -> Any:
        self._topics, description = self._events.joining()
        self._joins += 1
        self.fetching.link.client.set_topics(self._topics)
        return ConsumerProtocolMemberMetadata(0, sorted(self._topics), _PREFIX.pack(self._joins) + description)

    def _note_join(self, generation: int) -> None:
        """The group may go on without a static member that is late, and yet not drop it."""
        if generation != self._generation + 1:
            self._events.dropped()
        self._generation = generation

    async def _lead(self, response: Any) -> dict[str, Any]:
        members = {member[0]: ConsumerProtocolMemberMetadata.decode(member[-1]) for member in response.members}
        counts = await self._partition_counts({topic for each in members.values() for topic in each.subscription})
        descriptions = {member: each.user_data[_PREFIX.size :] for member, each in members.items()}
        shares = self._events.leading(descriptions, counts)
        return {
            member: _encode(shares.get(member, Share((), b"")), each.subscription) for member, each in members.items()
        }

    async def _partition_counts(self, topics: set[str]) -> dict[str, int]:
        client, coordinator = self.fetching.link.client, self._coordinator
        client.set_topics(topics)
        while not await client.force_metadata_update():
            continue
        if denied := topics & client.cluster.unauthorized_topics:
            self._events.troubled(errors.TopicAuthorizationFailedError(denied))
            raise asyncio.CancelledError
        # From here on, aiokafka starts a rebalance when a count changes.
        coordinator._group_subscription = topics
        coordinator._metadata_snapshot = coordinator._get_metadata_snapshot()
        return {topic: count for topic, count in coordinator._metadata_snapshot.items() if count}

    def _decode(self, data: bytes) -> None:
        assignment = ConsumerProtocolMemberAssignment.decode(data)
        partitions = [Partition(*tp) for tp in assignment.partitions()]
        # A static member that restarts is handed its old share, even if it now wants other topics.
        current = assignment.user_data.startswith(_digest(self._topics))
        self._share = Share(partitions, assignment.user_data[_PREFIX.size :]) if current else None
        topics = self._topics | {partition.topic for partition in partitions}
        self.fetching.inner._subscription.subscription._topics = topics
        self.fetching.link.client.set_topics(topics | (self._coordinator._group_subscription or set()))

    def on_assignment(self, assignment: object) -> None:
        """Too late for `_decode`: by now aiokafka has checked the share against the topics it first subscribed to."""

    def on_partitions_assigned(self, assigned: object) -> None:
        if self._share is None:
            self._events.dropped()
            self.rejoin()
        else:
            self._identity = (self._coordinator.member_id, self._coordinator.generation)
            self._events.joined(self._share, *self._identity)

    async def _commit(self, assignment: Any, offsets: Any) -> None:
        coordinator, identity, backoff = self._coordinator, self._identity, Backoff()
        while self._stands(identity) and assignment.active:
            if coordinator.coordinator_id is None:
                await coordinator.ensure_coordinator_known()
                continue
            try:
                await coordinator._do_commit_offsets(assignment, offsets)
                self.fetching.link.holdups.clear("commits")
                return
            except _MOVED_ON:
                break
            except errors.KafkaError as error:
                if not error.retriable or isinstance(error, Unanswered):
                    raise
                if isinstance(error, errors.BrokerResponseError):
                    message = f"The coordinator of group {coordinator.group_id} answers commits with {describe(error)}."
                    self.fetching.link.holdups.note("error", "commits", message)
            await backoff.wait()
        raise errors.CommitFailedError

    def _stands(self, identity: tuple[str, int] | None) -> bool:
        coordinator = self._coordinator
        return identity is not None and identity == self._identity == (coordinator.member_id, coordinator.generation)


def _digest(topics: Collection[str]) -> bytes:
    return _PREFIX.pack(zlib.crc32(",".join(sorted(topics)).encode()))


def _encode(share: Share, subscription: Collection[str]) -> Any:
    return ConsumerProtocolMemberAssignment(0, by_topic(share.partitions), _digest(subscription) + share.data)


class _HeartbeatV3(RequestStruct):  # type: ignore[misc]
    API_KEY = HeartbeatRequest.API_KEY
    API_VERSION = 3
    RESPONSE_TYPE = HeartbeatResponse_v1
    SCHEMA = Schema(("group", String()), ("generation", Int32), ("member", String()), ("instance", String()))


class _StaticHeartbeat(Request[_HeartbeatV3]):  # type: ignore[misc]
    API_KEY = HeartbeatRequest.API_KEY

    def __init__(self, coordinator: Any) -> None:
        self._fields = (coordinator.group_id, coordinator.generation, coordinator.member_id)
        self._instance = coordinator._group_instance_id

    def build(self, request_struct_class: Any) -> Any:
        return request_struct_class(*self._fields, self._instance)
