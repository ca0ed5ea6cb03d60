"""One connection to a node. It knows when it is throttled, when it has gone silent, and when its login expires."""

import asyncio
import math
import time
from collections.abc import Callable
from typing import Any

from aiokafka import errors
from aiokafka.conn import AIOKafkaConnection, CloseReason
from aiokafka.protocol.group import HeartbeatRequest, JoinGroupRequest, SyncGroupRequest

from asyncstreams._broker.kafka.calls import collect
from asyncstreams._broker.kafka.security import TokenExchange
from asyncstreams._broker.kafka.views import FindCoordinators, Metadata
from asyncstreams._broker.kafka.wire import INT, Fetch, ListOffsets

# Seconds of silence after which a connection is given up. A broker answers the quick requests from memory.
QUICK_TIMEOUT, TIMEOUT, DOUBTED_TIMEOUT = 5.0, 10.0, 2.0
_QUICK = {kind.API_KEY for kind in (HeartbeatRequest, Metadata, Fetch, ListOffsets, FindCoordinators)}
_REBALANCING = {JoinGroupRequest.API_KEY, SyncGroupRequest.API_KEY}  # These wait for the slowest member.


class Unanswered(errors.NodeNotReadyError):  # type: ignore[misc]
    """A request was sent and its connection was lost. It may yet reach the broker, after any later one."""


class Connection(AIOKafkaConnection):  # type: ignore[misc]
    muted_until = 0.0  # A broker that throttles a connection does not read from it meanwhile.
    heard = 0.0
    doubted = False  # Whether another connection went silent, and this one has not been heard from since.
    on_throttle: Callable[[int, float], None] | None = None  # Gets the kind of request, and the seconds.
    on_silence: Callable[[], None]
    _renew_at = math.inf
    _silence = 0.0
    _unwritten = 0

    def __init__(self, host: str, port: int, **arguments: Any) -> None:
        super().__init__(host, port, **arguments)
        self._chunks: list[memoryview] = []  # What has come of an answer, or of the size that goes before it.
        self._missing = INT.size
        self._in_answer = False

    @property
    def load(self) -> int:
        return len(self._requests)

    @property
    def is_open(self) -> bool:
        return bool(self.connected()) and not self._writer.is_closing()

    @property
    def expiring(self) -> bool:
        """Whether the broker will soon answer a request by closing the connection."""
        return time.monotonic() > self._renew_at

    def offers(self, kind: Any) -> bool:
        lowest, highest = self._versions.get(kind.API_KEY, (0, -1))
        return bool(lowest <= kind.VERSIONS[-1] and highest >= kind.VERSIONS[0])

    def send(self, request: Any) -> asyncio.Future[Any]:
        """Writes the request at once. Only `is_overdue` bounds the wait for its answer."""
        if not self.is_open:
            raise errors.KafkaConnectionError(f"No connection to {self.host}:{self.port}")
        try:
            prepared = request.prepare(self._versions)
        except (NotImplementedError, errors.IncompatibleBrokerVersion):
            if hasattr(request, "VERSIONS"):
                raise
            name = type(request).__name__.removesuffix("Request")
            raise errors.IncompatibleBrokerVersion(f"this broker offers no usable version of {name} requests") from None
        number = self._next_correlation_id()
        header = prepared.build_request_header(correlation_id=number, client_id=self._client_id).encode()
        body = prepared.encode()
        self._writer.write(b"".join((INT.pack(len(header) + len(body)), header, body)))
        answer: asyncio.Future[Any] = self._loop.create_future()
        answer.add_done_callback(collect)
        self._requests.append((number, prepared, answer))
        return answer

    def is_overdue(self, elapsed: float) -> bool:
        """Counts `elapsed` seconds as silence unless bytes have moved, and says whether there has been too much."""
        unwritten = self._writer.transport.get_write_buffer_size()
        if unwritten < self._unwritten:
            self._note_life()
        self._unwritten = unwritten
        if not self._requests or time.monotonic() < self.muted_until:
            return False
        self._silence += elapsed
        return self._silence > self._timeout(self._requests[0][1])

    def abort(self) -> None:
        writer = self._writer
        self.close(CloseReason.SHUTDOWN)
        if writer is not None:
            writer.transport.abort()  # A plain close would go on writing, and wait for a frozen peer.

    def authenticator_oauth(self) -> Any:
        return TokenExchange(sasl_oauth_token_provider=self._sasl_oauth_token_provider)

    def _timeout(self, request: Any) -> float:
        if self.doubted:
            seconds = DOUBTED_TIMEOUT
        elif request.API_KEY in _REBALANCING:
            seconds = self._request_timeout
        else:
            seconds = QUICK_TIMEOUT if request.API_KEY in _QUICK else TIMEOUT
        return seconds + (request.wait if isinstance(request, Fetch) else 0)

    def _note_life(self) -> None:
        self.heard = time.monotonic()
        self.doubted = False
        self._silence = 0.0

    def _create_reader_task(self) -> Any:
        """The task is left only to notice the end. Its stream would copy a large answer several times over."""
        self._reader.feed_data = self._receive
        return super()._create_reader_task()

    def _receive(self, data: bytes) -> None:
        self._note_life()
        rest = memoryview(data)
        while len(rest) >= self._missing and self._reader:
            whole = b"".join((*self._chunks, rest[: self._missing]))
            rest = rest[self._missing :]
            self._chunks.clear()
            self._in_answer = not self._in_answer
            self._missing = int.from_bytes(whole) if self._in_answer else INT.size
            if not self._in_answer:
                try:
                    self._handle_frame(whole)
                except Exception as error:  # This is no Kafka, or it answered what was not asked.
                    self.close(CloseReason.OUT_OF_SYNC, error)
        if rest:
            self._chunks.append(rest)
            self._missing -= len(rest)

    def _handle_frame(self, frame: bytes) -> None:
        _, request, answer = self._requests[0]
        super()._handle_frame(frame)
        if answer.cancelled() or answer.exception():
            return
        if lifetime_ms := getattr(answer.result(), "session_lifetime_ms", 0):
            self._renew_at = self.heard + 0.85 * lifetime_ms / 1000
        if (throttle_ms := getattr(answer.result(), "throttle_time_ms", 0)) > 0:
            self.muted_until = self.heard + throttle_ms / 1000
            if self.on_throttle:
                self.on_throttle(request.API_KEY, throttle_ms / 1000)
