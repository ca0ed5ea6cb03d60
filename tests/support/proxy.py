"""A network between a test and Kafka, which can add delay, go silent, cut a node off and change answers.

A `Proxy` stands in front of some addresses, and swaps them for its own in each answer that names a broker. So a client
that bootstraps through it stays behind it, while other clients of the same cluster reach the brokers directly. It reads
Kafka's framing, and so cannot carry TLS. It runs on a thread of its own, and every method may be called from any other.
"""

import asyncio
import struct
import threading
import time
from collections import Counter, deque
from contextlib import contextmanager

PRODUCE, FETCH, LIST_OFFSETS, METADATA = 0, 1, 2, 3
OFFSET_COMMIT, OFFSET_FETCH, FIND_COORDINATOR, JOIN_GROUP = 8, 9, 10, 11
API_VERSIONS, INIT_PRODUCER_ID, ADD_PARTITIONS, END_TXN = 18, 22, 24, 26

_SIZE = struct.Struct(">i")
_REQUEST = struct.Struct(">4xh6xh")  # The kind of request, and the length of the client id that follows.
_OFFERED = struct.Struct(">hhh")


class Proxy:
    """`targets` are HOST:PORT with commas between them, and their places in that list are the node numbers here."""

    def __init__(self, targets, *, round_trip=0.0):
        self.round_trip = round_trip  # Seconds that are added to each exchange.
        self.requests = Counter()  # By kind.
        self.accepted = 0
        self.most_unanswered = Counter()  # By kind, the most requests that one connection had in flight.
        self.versions = {}  # By kind, the highest version to offer clients, or None to offer none.
        self.on_request = None  # Given the node, kind and frame. It may return an answer, and Kafka then gets nothing.
        self.on_answer = None  # Given the node, kind and frame. It returns the frame to pass on.
        self._targets = [(host, int(port)) for host, port in (each.rsplit(":", 1) for each in targets.split(","))]
        self._cut = set()
        self._cut_clients = set()
        self._pipes = set()
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="proxy", daemon=True)
        self._thread.start()
        self._servers = [self._await(self._listen(node)) for node in range(len(self._targets))]
        self.ports = [server.sockets[0].getsockname()[1] for server in self._servers]
        self.brokers = ",".join(f"127.0.0.1:{port}" for port in self.ports)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    @property
    def connections(self):
        return len(self._pipes)

    def silence(self, *nodes):
        """Every open connection to the nodes, or to all, carries nothing from now on, and is not closed."""

        async def apply():
            for pipe in self._pipes:
                pipe.silent |= not nodes or pipe.node in nodes

        self._await(apply())

    def reset(self, *nodes):
        """Every open connection to the nodes, or to all, is broken off."""

        async def apply():
            for pipe in list(self._pipes):
                if not nodes or pipe.node in nodes:
                    pipe.abort()

        self._await(apply())

    def cut(self, *nodes):
        """Like `silence`, and so for each new connection until `mend`."""
        self._cut |= set(nodes or range(len(self._targets)))
        self.silence(*nodes)

    def cut_clients(self, *client_ids):
        """Each connection with one of these client ids goes silent at its next request, until `mend`."""
        self._cut_clients |= {client_id.encode() for client_id in client_ids}

    def mend(self, *, reset=False):
        """New connections work again. Those that went silent stay so, or are broken off with `reset`."""

        async def apply():
            self._cut = set()
            self._cut_clients = set()
            for pipe in list(self._pipes):
                if reset and pipe.silent:
                    pipe.abort()

        self._await(apply())

    @contextmanager
    def black_hole(self, *nodes):
        self.cut(*nodes)
        try:
            yield
        finally:
            self.mend()

    def close(self):
        async def stop():
            for server in self._servers:
                server.close()
            for pipe in list(self._pipes):
                pipe.abort()
            for task in asyncio.all_tasks() - {asyncio.current_task()}:
                task.cancel()
            await asyncio.sleep(0.01)

        if not self._loop.is_closed():
            self._await(stop())
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()
            self._loop.close()

    def _await(self, work):
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()

    async def _listen(self, node):
        return await self._loop.create_server(lambda: _Pipe(self, node).client, "127.0.0.1", 0)

    def _edit(self, node, kind, frame):
        if kind in (METADATA, FIND_COORDINATOR):
            for (host, port), ours in zip(self._targets, self.ports, strict=True):
                frame = frame.replace(host.encode() + _SIZE.pack(port), host.encode() + _SIZE.pack(ours))
        if kind == API_VERSIONS and self.versions:
            frame = _offer(frame, self.versions)
        return self.on_answer(node, kind, frame) if self.on_answer else frame


def framed(body):
    return _SIZE.pack(len(body)) + body


def _offer(frame, versions):
    """Lowers the versions in an answer to ApiVersions 0, which is the one that aiokafka sends."""
    offered = [
        _OFFERED.pack(kind, min(lowest, versions.get(kind, lowest)), min(highest, versions.get(kind, highest)))
        for kind, lowest, highest in _OFFERED.iter_unpack(frame[14:])
        if versions.get(kind, highest) is not None
    ]
    return framed(frame[4:10] + _SIZE.pack(len(offered)) + b"".join(offered))


class _Pipe:
    """A client's connection, and the one to Kafka that goes with it."""

    def __init__(self, proxy, node):
        self.node = node
        self.silent = node in proxy._cut
        self.client = _End(self, self._from_client)
        self.broker = _End(self, self._from_broker)
        self._proxy = proxy
        self._unanswered = deque()
        proxy.accepted += 1
        proxy._pipes.add(self)
        self._connecting = None if self.silent else asyncio.create_task(self._connect())

    def abort(self):
        self._proxy._pipes.discard(self)
        if self._connecting:
            self._connecting.cancel()
        for end in (self.client, self.broker):
            if end.transport:
                end.transport.abort()

    def lost(self, end):
        if end is self.client:
            self.broker.write(None, self._proxy.round_trip / 2)
            self._proxy._pipes.discard(self)
        elif not self.silent:
            self.client.write(None, self._proxy.round_trip / 2)

    async def _connect(self):
        try:
            await asyncio.get_running_loop().create_connection(lambda: self.broker, *self._proxy._targets[self.node])
        except OSError:
            self.lost(self.broker)

    def _from_client(self, frame):
        proxy = self._proxy
        kind, length = _REQUEST.unpack_from(frame)
        if frame[_REQUEST.size : _REQUEST.size + length] in proxy._cut_clients:
            self.silent = True
            return
        proxy.requests[kind] += 1
        if proxy.on_request and (answer := proxy.on_request(self.node, kind, frame)):
            self._unanswered.append((kind, answer))
            self._release_own_answers()
        else:
            self._unanswered.append((kind, None))
            self.broker.write(frame, proxy.round_trip / 2)
        proxy.most_unanswered[kind] = max(proxy.most_unanswered[kind], len(self._unanswered))

    def _from_broker(self, frame):
        kind, _ = self._unanswered.popleft()
        self.client.write(self._proxy._edit(self.node, kind, frame), self._proxy.round_trip / 2)
        self._release_own_answers()

    def _release_own_answers(self):
        while self._unanswered and self._unanswered[0][1]:
            self.client.write(self._unanswered.popleft()[1], self._proxy.round_trip)


class _End(asyncio.Protocol):
    def __init__(self, pipe, on_frame):
        self.transport = None
        self._pipe = pipe
        self._on_frame = on_frame
        self._received = bytearray()
        self._delayed = deque()  # When each frame is due. None stands for the end of the connection.

    def connection_made(self, transport):
        self.transport = transport
        self._flush()

    def connection_lost(self, error):
        self._pipe.lost(self)

    def data_received(self, data):
        if self._pipe.silent:
            return
        received = self._received
        received += data
        while len(received) >= 4 and len(received) >= (size := 4 + _SIZE.unpack_from(received)[0]):
            frame = bytes(memoryview(received)[:size])
            del received[:size]
            self._on_frame(frame)

    def write(self, frame, delay):
        self._delayed.append((time.monotonic() + delay, frame))
        if len(self._delayed) == 1:
            self._flush()

    def _flush(self):
        while self._delayed and self.transport:
            due, frame = self._delayed[0]
            if (remaining := due - time.monotonic()) > 0:
                asyncio.get_running_loop().call_later(remaining, self._flush)
                return
            self._delayed.popleft()
            if frame is None:
                self.transport.close()
            elif not self._pipe.silent and not self.transport.is_closing():
                self.transport.write(frame)
