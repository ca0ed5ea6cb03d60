"""What the transaction coordinator keeps for one transactional id."""

import asyncio
from collections.abc import Callable
from typing import Protocol

from asyncstreams._broker.protocol import Fenced


class Participant(Protocol):
    def write_marker(self, transaction: str, *, commit: bool) -> None: ...


class Transactions:
    def __init__(self, name: str, on_marker: Callable[[Participant], None]) -> None:
        self.name = name
        self._on_marker = on_marker
        self._epoch = 0
        self._timeout = 0.0
        self._participants: list[Participant] = []
        self._committing = False  # The commit is decided and acknowledged, and its markers are not yet written.
        self._timer: asyncio.TimerHandle | None = None

    def take_over(self, timeout: float) -> int:
        """Fences the last holder and settles its transaction. Returns the new epoch."""
        self._timeout = timeout
        self._fence()
        return self._epoch

    def enlist(self, epoch: int, participant: Participant) -> None:
        """Adds to the open transaction, or begins one."""
        self._admit(epoch)
        if self._committing:
            self._write_markers()
        if not self._participants:
            self._timer = asyncio.get_running_loop().call_later(self._timeout, self._fence)
        if participant not in self._participants:
            self._participants.append(participant)

    def commit(self, epoch: int, marker_delay: float) -> None:
        self._admit(epoch)
        self._committing = True
        if marker_delay:
            self._stop_timer()
            self._timer = asyncio.get_running_loop().call_later(marker_delay, self._write_markers)
        else:
            self._write_markers()

    def _admit(self, epoch: int) -> None:
        if epoch != self._epoch:
            raise Fenced(f"transactional id {self.name} has a newer producer, or its transaction timed out")

    def _fence(self) -> None:
        self._epoch += 1
        self._write_markers()

    def _write_markers(self) -> None:
        self._stop_timer()
        participants, self._participants = self._participants, []
        commit, self._committing = self._committing, False
        for participant in participants:
            participant.write_marker(self.name, commit=commit)
        for participant in participants:
            self._on_marker(participant)

    def _stop_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None
