"""A producer's dealings with its coordinators, in place of aiokafka's and behind its public methods.

aiokafka's transaction manager still says what is due. Its sender waits a flat 20 ms whenever the last transaction is
still ending, retries all else at a flat rate, and dies of any code that it does not know.
"""

import time
from collections.abc import Awaitable, Callable
from typing import Any

from aiokafka import errors
from aiokafka.client import CoordinationType
from aiokafka.protocol.transaction import (
    AddOffsetsToTxnRequest,
    AddPartitionsToTxnRequest,
    EndTxnRequest,
    InitProducerIdRequest,
    TxnOffsetCommitRequest,
)

from asyncstreams._broker.kafka import codes
from asyncstreams._broker.kafka.calls import Backoff
from asyncstreams._broker.kafka.connection import Unanswered
from asyncstreams._broker.kafka.describing import DescribeTransaction, Standing
from asyncstreams._broker.kafka.faults import describe
from asyncstreams._broker.kafka.link import Link
from asyncstreams._broker.kafka.wire import by_topic
from asyncstreams._broker.protocol import Unavailable

_LANE = "transaction"
_FIRST_PAUSE = 0.001  # Markers are written within a few milliseconds of a commit.
_ROUTINE = 1.0  # Seconds of retries that are no news.


class Transactions:
    def __init__(self, link: Link, manager: Any, on_retry: Callable[[Exception], None]) -> None:
        self.follows_a_commit = False  # Whether the id's last holder is known to have committed all that it wrote.
        self._link = link
        self._manager = manager
        self._on_retry = on_retry
        self._id: str | None = manager.transactional_id
        self._group = ""
        self._coordinators: dict[int, int] = {}

    @property
    def id(self) -> str | None:
        return self._id

    @property
    def producer(self) -> int:
        return int(self._manager.producer_id)

    @property
    def epoch(self) -> int:
        return int(self._manager.producer_epoch)

    async def init(self) -> None:
        """Gets the producer its id, and so fences the last holder of its transactional id."""
        last = await self._describe()  # Fencing makes the coordinator forget how the last transaction ended.
        answer = await self._ask(InitProducerIdRequest(self._id, self._manager.transaction_timeout_ms))
        self._manager.set_pid_and_epoch(answer.producer_id, answer.producer_epoch)
        # No producer here aborts. The coordinator does, and uses up an epoch for it, so none can have come between.
        if last and (last.producer, last.epoch + 1) == (self.producer, self.epoch):
            self.follows_a_commit = last.state in ("PrepareCommit", "CompleteCommit")

    async def run(self, on_added: Callable[[], None], flush: Callable[[], Awaitable[None]]) -> None:
        manager = self._manager
        while True:
            if partitions := list(manager.partitions_to_add()):
                await self.add_partitions(partitions)
                for partition in partitions:
                    manager.partition_added(partition)
                on_added()
            elif (group := manager.consumer_group_to_add()) is not None:
                await self.add_group(group)
                manager.consumer_group_added(group)
            elif (due := manager.offsets_to_commit()) is not None:
                await self._commit_offsets(dict(due[0]), due[1])
            elif (outcome := manager.needs_transaction_commit()) is not None:
                await flush()
                if not manager.is_empty_transaction():
                    await self._ask(EndTxnRequest(self._id, manager.producer_id, manager.producer_epoch, outcome))
                manager.complete_transaction()
            else:
                await manager.make_task_waiter()

    async def add_partitions(self, partitions: list[Any]) -> None:
        await self._ask(AddPartitionsToTxnRequest(self._id, self.producer, self.epoch, by_topic(partitions)))

    async def add_group(self, group: str) -> None:
        self._group = group
        await self._ask(AddOffsetsToTxnRequest(self._id, self.producer, self.epoch, group))

    async def commit(self) -> None:
        """For a transaction that aiokafka's manager knows nothing of."""
        await self._ask(EndTxnRequest(self._id, self.producer, self.epoch, True))

    async def _describe(self) -> Standing | None:
        """None if the id is new, or the broker cannot or will not say."""
        if self._id is None:
            return None
        try:
            standing: Standing = await self._ask(DescribeTransaction(self._id))
        except (errors.BrokerResponseError, errors.IncompatibleBrokerVersion):
            return None
        return standing

    async def _commit_offsets(self, offsets: dict[Any, Any], group: str) -> None:
        manager = self._manager
        topics = by_topic((topic, (number, *commit)) for (topic, number), commit in offsets.items())
        await self._ask(TxnOffsetCommitRequest(self._id, group, manager.producer_id, manager.producer_epoch, topics))
        for partition, commit in offsets.items():
            manager.offset_committed(partition, commit.offset, group)

    async def _ask(self, request: Any) -> Any:
        kind = CoordinationType.GROUP if isinstance(request, TxnOffsetCommitRequest) else CoordinationType.TRANSACTION
        began = time.monotonic()
        backoff = Backoff(first=_FIRST_PAUSE)
        while True:
            try:
                return await self._attempt(kind, request)
            except errors.KafkaError as error:
                if not codes.may_retry(error):
                    raise
                if not isinstance(error, errors.ConcurrentTransactions):
                    self._coordinators.pop(kind, None)
                self._on_retry(error)
                if isinstance(error, errors.BrokerResponseError) and time.monotonic() - began > _ROUTINE:
                    message = f"A producer's coordinator keeps answering {describe(error)}."
                    self._link.holdups.note("error", "transactions", message)
            await backoff.wait()

    async def _attempt(self, kind: int, request: Any) -> Any:
        node = await self._coordinator(kind)
        try:
            answer = await self._link.send(node, request, group=_LANE)
        except Unanswered as error:
            # These do not say which transaction they are for. Only a new epoch keeps a late one from the next.
            if isinstance(request, EndTxnRequest | TxnOffsetCommitRequest):
                raise Unavailable(error.args[0]) from None
            raise
        found = [(code, topic) for topic, partitions in getattr(answer, "errors", ()) for _, code in partitions]
        subjects = {codes.GROUP_DENIED: self._group, codes.TRANSACTION_DENIED: self._id}
        for code, topic in found or [(answer.error_code, self._id or "")]:
            if code != codes.NOT_ATTEMPTED:  # Another partition of the request has the reason.
                codes.check(code, subjects.get(code, topic))
        return answer

    async def _coordinator(self, kind: int) -> int:
        cluster = self._link.cluster
        if self._id is None:
            return cluster.any_node()
        if kind not in self._coordinators:
            key = self._group if kind == CoordinationType.GROUP else self._id
            self._coordinators[kind] = await cluster.coordinator(kind, key)
        return self._coordinators[kind]
