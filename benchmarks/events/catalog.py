"""The events, who goes through them, and what asyncstreams aims for."""

from dataclasses import dataclass, replace
from typing import Literal

from benchmarks.targets import Target
from benchmarks.workloads import CONTENDERS, OURS, RELEASE

SESSION_TIMEOUT = 10  # Seconds. It is asyncstreams' default, and the peers are given it.
PEERS = ("kafka-streams", "quix")

_APPS = {
    OURS: "asyncstreams_events",
    RELEASE: "asyncstreams_events",
    "kafka-streams": "StreamsEvents",
    "quix": "quix_events",
}
ENTRANTS = {name: replace(CONTENDERS[name], app=app) for name, app in _APPS.items()}
HAVE_STANDBYS = (OURS, "kafka-streams")


@dataclass(frozen=True)
class Event:
    script: Literal["join", "stop", "kill", "empty_disk", "silence", "regroup"]
    partitions: int = 4
    stored_keys: int = 0
    value_bytes: int = 500
    standby: bool = False
    round_trip: float | None = None  # Seconds that a proxy adds. None leaves the proxy out.
    probe_interval: float = 0.02  # For each partition.
    peers: tuple[str, ...] = ()

    @property
    def contenders(self) -> tuple[str, ...]:
        return (OURS, RELEASE, *self.peers)

    def in_miniature(self) -> "Event":
        return replace(self, partitions=min(self.partitions, 8), stored_keys=self.stored_keys // 300)


_large = Event("join", stored_keys=300_000, peers=PEERS)
_distant = Event("join", partitions=200, round_trip=0.08, probe_interval=0.25)

EVENTS = {
    "join": _large,
    "join-tenfold": replace(_large, value_bytes=5000),
    "stop": replace(_large, script="stop", standby=True),
    "kill": replace(_large, script="kill", standby=True),
    "join-200": _distant,
    "empty-disk": replace(_distant, script="empty_disk"),
    "silence": Event("silence", round_trip=0),
    "regroup": Event("regroup", partitions=48, probe_interval=1),
}


def _pause(title: str, event: str, seconds: float) -> Target:
    return Target(title, "pause_s", ((event, OURS),), high=seconds, unit="s")


_regroup = (("regroup", OURS),)

EVENT_TARGETS = (
    _pause("A worker joins, with 150 MB of state", "join", 1),
    _pause("A worker joins, with 1.5 GB of state", "join-tenfold", 1),
    _pause("A worker stops, with a standby", "stop", 1),
    _pause("`kill -9`, with a standby", "kill", SESSION_TIMEOUT + 1),
    _pause("A worker joins; 200 stateful partitions, 80 ms round trips", "join-200", 3),
    _pause("200 small tasks start on an empty disk, 80 ms round trips", "empty-disk", 10),
    _pause("All connections go silent", "silence", 12),
    Target("`key_by` and a window: internal records for each input", "internal", _regroup, high=10, unit=""),
    Target("The same when idle: internal records a second", "internal_idle", _regroup, high=0, unit=""),
)
