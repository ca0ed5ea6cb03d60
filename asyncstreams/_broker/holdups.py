"""Keeps track of what delays a worker's requests, for the log and for `Broker.holdups`."""

import asyncio
import logging
from collections.abc import Hashable
from dataclasses import dataclass

from asyncstreams._broker.protocol import Holdup, HoldupKind, Partition

log = logging.getLogger("asyncstreams.kafka")

# Seconds for which a trouble must recur before it counts, in the order in which they are reported. Elections are
# routine, and Kafka also blames replicas for a transactional write that met a busy coordinator.
_PATIENCE: dict[HoldupKind, float] = {
    "network": 0,
    "replicas": 3,
    "leader": 3,
    "quota": 0,
    "transaction": 1,
    "error": 5,
}
_FORGOTTEN_AFTER = 3.0  # Longer than any back-off.
_WARN_EVERY = 30.0


@dataclass
class _Trouble:
    message: str
    since: float
    until: float
    counts: bool = False


class Holdups:
    def __init__(self) -> None:
        self._troubles: dict[tuple[HoldupKind, Hashable], _Trouble] = {}
        self._warned: dict[Hashable, float] = {}

    def note(self, kind: HoldupKind, subject: Hashable, message: str, lasting: float = 0) -> None:
        """The trouble has just shown itself. If it goes on, it shows again once `lasting` seconds have passed."""
        now = asyncio.get_running_loop().time()
        trouble = self._troubles.get((kind, subject))
        if trouble is None or trouble.until < now:
            trouble = self._troubles[kind, subject] = _Trouble(message, now, now)
        trouble.message = message
        trouble.until = max(trouble.until, now + lasting + _FORGOTTEN_AFTER)
        trouble.counts = now - trouble.since >= _PATIENCE[kind]
        if trouble.counts:
            self.warn((kind, subject.topic if isinstance(subject, Partition) else subject), message)

    def clear(self, subject: Hashable) -> None:
        """A request has got through."""
        if self._troubles:
            for kind in _PATIENCE:
                self._troubles.pop((kind, subject), None)

    def current(self) -> list[Holdup]:
        now = asyncio.get_running_loop().time()
        self._troubles = {key: trouble for key, trouble in self._troubles.items() if trouble.until >= now}
        found = [Holdup(kind, trouble.message) for (kind, _), trouble in self._troubles.items() if trouble.counts]
        return sorted(found, key=lambda holdup: list(_PATIENCE).index(holdup.kind))

    def warn(self, subject: Hashable, message: str) -> None:
        """Logs each subject at most twice a minute, however many of a worker's clients run into it."""
        now = asyncio.get_running_loop().time()
        if subject not in self._warned or now - self._warned[subject] > _WARN_EVERY:
            self._warned[subject] = now
            log.warning("%s", message)

    def note_quota(self, traffic: str, quota: str, seconds: float) -> None:
        message = f"Kafka is holding back {traffic} for {seconds:.1f} s: this client is over its {quota} quota."
        self.note("quota", quota, message, seconds)

    def note_replicas(self, partition: Partition, answer: str, lasting: float = 0) -> None:
        message = f"{partition} has too few in-sync replicas to take a write ({answer})."
        self.note("replicas", partition, message, lasting)

    def note_leader(self, partition: Partition, answer: str) -> None:
        message = f"{partition} has no leader, or a stale one ({answer})."
        self.note("leader", partition, message)
