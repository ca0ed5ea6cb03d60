"""Delivers a producer's batches, in place of aiokafka's sender, which has one request in flight to each node.

A leader remembers the sequence numbers of a producer's last five batches, so five can be in flight: if one fails, it
turns down those behind it, and all are sent again. Two things must hold for that.

- A partition's batches in flight are on one connection, so that they arrive in order.
- The leader already knows the producer. It would take any sequence number from a stranger, and a second batch could
  land behind a first that was rejected. So a partition's first batch travels alone.
"""

import asyncio
import math
import time
from collections import defaultdict, deque
from collections.abc import Coroutine, Hashable
from concurrent.futures import Executor
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from aiokafka import errors

from asyncstreams._broker.kafka import codes
from asyncstreams._broker.kafka.calls import Backoff, Tasks, collect
from asyncstreams._broker.kafka.connection import Connection
from asyncstreams._broker.kafka.link import Link
from asyncstreams._broker.kafka.transactions import Transactions
from asyncstreams._broker.kafka.wire import Produce
from asyncstreams._broker.protocol import Partition

_IN_FLIGHT = 5
_KNOWN_FOR = 30.0  # Seconds after an acknowledgement for which the leader surely remembers the producer.
_REPLICATION_TIMEOUT = 8.0  # Below the connection's, so that slow replicas are told apart from a silent node.
_LEADERLESS_PAUSE = 0.05
_SLOW_CODECS = ("gzip", "lz4")  # At the levels that aiokafka uses, these take longer than a change of thread.
_WORTH_A_THREAD = 128 << 10


@dataclass
class _Queue:
    """One partition's batches that are not acknowledged."""

    batches: deque[Any] = field(default_factory=deque)
    sent: int = 0  # How many of them are on their way to `node`.
    node: int = -1
    failed: bool = False  # Whether one of those must be sent again, and so all behind it.
    set_back: bool = False  # Whether a holdup may have been noted for it.


class Sender:
    def __init__(self, producer: Any, link: Link, compressor: Executor) -> None:
        """Installs itself in the `producer`, which is not started."""
        self.sender_task: asyncio.Future[None] = asyncio.get_running_loop().create_future()  # Ends at any failure.
        self.sender_task.add_done_callback(collect)
        self.last_error: Exception | None = None  # The last that was met by trying again.
        self._link = link
        self._manager = producer._txn_manager
        self._accumulator = producer._message_accumulator
        self._compressor = compressor if producer._compression_type in _SLOW_CODECS else None
        self.transactions = Transactions(link, self._manager, self._note_retry)
        # A new epoch fences a closed producer's late batches. With none, closing the connection is the best there is.
        self._lane: Hashable = link if self._manager.transactional_id is None else "produce"
        self._tasks = Tasks()
        self._queues: dict[Any, _Queue] = {}
        self._acknowledged: dict[Any, float] = {}
        self._serving: dict[int, asyncio.Event] = {}
        producer._sender = self

    async def start(self) -> None:
        await self.transactions.init()
        self._start(self._keep_collecting())
        if self._manager.transactional_id is not None:
            self._start(self.transactions.run(self._collect_soon, self._accumulator.flush_for_commit))

    async def close(self) -> None:
        self.halt()

    def halt(self) -> None:
        self._tasks.cancel()
        self.sender_task.cancel()
        uncollected = [batch for batches in self._accumulator._batches.values() for batch in batches]
        for batch in (*self._accumulator._pending_batches, *uncollected):
            batch.future.cancel()

    def _start(self, work: Coroutine[Any, Any, None]) -> None:
        self._tasks.start(work).add_done_callback(self._ended)

    def _ended(self, task: asyncio.Task[None]) -> None:
        if not task.cancelled() and (error := task.exception()) and not self.sender_task.done():
            self._tasks.cancel()
            self.sender_task.set_exception(error)

    def _note_retry(self, error: Exception) -> None:
        self.last_error = error

    async def _keep_collecting(self) -> None:
        """Takes batches from aiokafka's accumulator as they come, which gives each its sequence number."""
        accumulator = self._accumulator
        while True:
            accumulator._waiter_future = asyncio.get_running_loop().create_future()
            for partition in list(accumulator._batches):
                queue = self._queues.setdefault(partition, _Queue())
                while partition in accumulator._batches:
                    queue.batches.append(accumulator._pop_batch(partition))
            if self._dispatch():
                await accumulator.waiter()
            else:
                await asyncio.wait([accumulator.waiter()], timeout=_LEADERLESS_PAUSE)

    def _collect_soon(self) -> None:
        if not self._accumulator.waiter().done():
            self._accumulator.waiter().set_result(None)

    def _dispatch(self) -> bool:
        """Sets each leader's task to work, and says whether every batch has a leader."""
        complete, adding = True, self._manager.partitions_to_add()
        for partition, queue in self._queues.items():
            if queue.sent == len(queue.batches) or partition in adding:
                continue
            try:
                node = queue.node if queue.sent else self._link.cluster.leadership(*partition).leader
            except errors.KafkaError as error:
                self._setback(partition, error)
                complete = False
                continue
            if node not in self._serving:
                self._serving[node] = asyncio.Event()
                self._start(self._serve(node))
            self._serving[node].set()
        return complete

    def _ready(self, node: int) -> list[Any]:
        """The partitions whose next batch can go to the node now."""
        leaders, adding = self._link.cluster.partitions, self._manager.partitions_to_add()
        recently = time.monotonic() - _KNOWN_FOR
        ready = []
        for partition, queue in self._queues.items():
            if queue.sent == len(queue.batches) or partition in adding:
                continue
            if queue.sent and (queue.node != node or self._acknowledged.get(partition, -math.inf) < recently):
                continue
            known = leaders.get(partition.topic, {}).get(partition.partition)
            if known is not None and known.leader == node:
                ready.append(partition)
        return ready

    async def _serve(self, node: int) -> None:
        link, backoff = self._link, Backoff()
        while self._ready(node):
            await link.pool.await_quota(node, Produce.API_KEY)
            try:
                most = 1 if self._lane is link else link.session.width
                if await self._stream(node, await link.connection(node, self._lane, most)):
                    continue
            except errors.NodeNotReadyError as error:
                self.last_error = error
            link.cluster.refresh_soon()
            await backoff.wait()
        del self._serving[node]
        if self._queues:  # Some may have another leader by now, or none.
            self._collect_soon()

    async def _stream(self, node: int, connection: Connection) -> bool:
        """Sends until nothing is in flight, and says whether all went well."""
        news, pool = self._serving[node], self._link.pool
        flights: deque[tuple[list[Any], asyncio.Future[Any]]] = deque()
        failed: list[_Queue] = []
        while True:
            news.clear()
            while flights and flights[0][1].done():
                failed += self._settle(*flights.popleft())
            held = failed or connection.expiring or pool.throttled_until(Produce.API_KEY, node) > time.monotonic()
            if not held and len(flights) < _IN_FLIGHT and (partitions := self._ready(node)):
                answer = await self._send(node, connection, partitions)
                answer.add_done_callback(lambda _: news.set())
                flights.append((partitions, answer))
            elif flights:
                await news.wait()
            else:
                break
        for queue in failed:
            for batch in islice(queue.batches, queue.sent):
                batch.drain_ready()  # Counts an attempt, for a user's metrics.
            queue.sent = 0
            queue.failed = False
        return not failed

    async def _send(self, node: int, connection: Connection, partitions: list[Any]) -> asyncio.Future[Any]:
        loop = asyncio.get_running_loop()
        batches = []
        for partition in partitions:
            queue = self._queues[partition]
            batches.append(queue.batches[queue.sent])
            queue.sent += 1
            queue.node = node
        topics = defaultdict(list)
        for batch in batches:
            batch.mark_dispatched()
            if self._compressor and batch._builder.size() >= _WORTH_A_THREAD:
                await loop.run_in_executor(self._compressor, batch.get_data_buffer)
            topics[batch.tp.topic].append((batch.tp.partition, batch.get_data_buffer()))
        if self._link.severed:
            raise asyncio.CancelledError
        try:
            return connection.send(Produce(self._manager.transactional_id, int(1000 * _REPLICATION_TIMEOUT), topics))
        except errors.KafkaConnectionError as error:
            lost = loop.create_future()
            lost.set_exception(error)
            return lost

    def _settle(self, partitions: list[Any], answer: asyncio.Future[Any]) -> list[_Queue]:
        """Returns the queues that must start again. Raises what no retry can mend."""
        if lost := answer.exception():
            self.last_error = errors.NodeNotReadyError(str(lost))
        results = {} if lost else {partition: result for partition, *result in answer.result().partitions}
        failed = []
        for partition in partitions:
            queue = self._queues[partition]
            if queue.failed:
                continue
            if lost or not self._acknowledge(partition, queue, *results[partition]):
                queue.failed = True
                failed.append(queue)
        return failed

    def _acknowledge(self, partition: Any, queue: _Queue, code: int, *placement: int) -> bool:
        if code:
            error = codes.error(code, partition.topic)
            if not codes.may_retry(error):
                queue.batches[0].failure(error)
                collect(queue.batches[0].future)
                raise error
            self._setback(partition, error)
            return False
        if queue.set_back:
            self._link.holdups.clear(partition)
        queue.batches.popleft().done(*placement)
        queue.sent -= 1
        self._acknowledged[partition] = time.monotonic()
        if not queue.batches:
            del self._queues[partition]
        return True

    def _setback(self, partition: Any, error: Any) -> None:
        self.last_error = error
        self._link.cluster.refresh_soon()
        self._queues[partition].set_back = True
        where = Partition(*partition)
        holdups, answer = self._link.holdups, codes.name(error.errno)
        if error.errno in codes.TOO_FEW_REPLICAS:
            holdups.note_replicas(where, answer)
        elif error.errno == codes.TIMED_OUT:
            holdups.note_replicas(where, answer, _REPLICATION_TIMEOUT)
        elif error.errno in codes.WRONG_LEADER:
            holdups.note_leader(where, answer)
        else:
            holdups.note("error", where, f"Kafka keeps answering {answer} to writes to {where}.")
