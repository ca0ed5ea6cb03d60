"""The outputs of finished records, on their way to one producer."""

from collections.abc import Callable

from asyncstreams._broker.protocol import Partition
from asyncstreams._broker.spool import Spool
from asyncstreams._core.job import Output


class Outbox:
    """Calls `wake` once it holds more than `send_at` bytes, and `hold` as it passes `limit` either way."""

    def __init__(self, send_at: int, limit: int, wake: Callable[[], None], hold: Callable[[bool], None]) -> None:
        self.size = 0  # The bytes that are queued.
        self.sending = 0  # The bytes that the broker has not acknowledged yet.
        self.limit = limit
        self.full = False
        self._queues: dict[Partition, Spool] = {}
        self._send_at = send_at
        self._alert_at = min(send_at, limit)
        self._wake = wake
        self._hold = hold

    def add(self, outputs: list[Output], size: int) -> None:
        for output in outputs:
            queue = self._queues.get(output.partition)
            if queue is None:
                queue = self._queues[output.partition] = Spool()
            queue.append(output.key, output.value, output.timestamp, output.headers)
        self.size += size
        if self.size > self._alert_at:
            self._alert()

    def take(self) -> dict[Partition, Spool]:
        batches = self._queues
        self._queues = {}
        self.sending = self.size
        self.size = 0
        self._alert_at = min(self._send_at, self.limit - self.sending)
        return batches

    def acknowledged(self) -> None:
        self.sending = 0
        if self.full and self.size <= self.limit:
            self.full = False
            self._hold(False)

    def _alert(self) -> None:
        self._alert_at = self.limit - self.sending
        self._wake()
        if self.size > self._alert_at and not self.full:
            self.full = True
            self._hold(True)
