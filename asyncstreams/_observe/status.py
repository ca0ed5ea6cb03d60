"""What `app.status()` returns and `/status` serves. Times are in seconds, and rates cover the last five."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

from asyncstreams._api.control import Control

# From the most pressing to the least.
Kind: TypeAlias = Literal[
    "silent_worker",
    "blocked_loop",
    "broker",
    "paused",
    "breaker",
    "paused_tenant",
    "failing_step",
    "giving_up",
    "stuck_key",
    "late",
    "missing_worker",
    "stopping",
    "starting",
    "rebalance",
    "restore",
    "cpu",
    "hot_key",
    "rate_limit",
    "concurrency",
    "slow_step",
    "buffer",
    "partitions",
    "standby",
    "none",
]

# What an unfinished record is doing, or waiting for.
Activity: TypeAlias = Literal[
    "running",
    "retry",
    "key",
    "slot",
    "step_limit",
    "rate_limit",
    "tenant_limit",
    "tenant_pause",
    "breaker",
    "batch",
    "paused",
    "other",
]


@dataclass(frozen=True, slots=True)
class Verdict:
    """What limits the worker, in one sentence, and what to do about it."""

    kind: Kind
    summary: str
    remedy: str = ""
    step: str | None = None
    commands: tuple[str, ...] = ()  # Those that `remedy` ends with, each ready to paste into a shell.

    def __str__(self) -> str:
        return f"{self.summary} {self.remedy}".rstrip()


@dataclass(frozen=True, slots=True, kw_only=True)
class Unfinished:
    key: str | None  # Printable, and of bounded length.
    offset: int | None  # None for a timer.
    age: float  # Since this worker took it in.
    step: str | None
    activity: Activity
    attempt: int  # The one that is running, or else the last that was made.
    error: str | None  # With whatever might be a value or a secret left out.
    behind: int  # Records of the same key that wait for it.
    retry_after: float | None = None  # The delay, if its last call raised RetryAfter. That is no error.


@dataclass(frozen=True, slots=True, kw_only=True)
class PartitionStatus:
    """`committed`, `position`, `end`, `lag` and `backlog` are None until the broker has told them."""

    topic: str
    partition: int
    state: Literal["starting", "restoring", "active"]
    committed: int | None = None
    position: int | None = None  # Everything below has been taken in.
    end: int | None = None
    lag: int | None = None  # From the committed offset to the end, as other tools count it.
    backlog: int | None = None  # Only what is still to do.
    running: int = 0
    waiting: int = 0
    parked: int = 0
    restored: float | None = None  # From 0 to 1, while restoring.
    oldest: Unfinished | None = None
    stuck: tuple[Unfinished, ...] = ()  # The first record of each key that is stuck, for the ten oldest.
    # The offsets from the oldest unfinished one to `position`, in ranges: (finished, running, waiting) for each.
    window: tuple[tuple[int, int, int], ...] = ()


@dataclass(frozen=True, slots=True, kw_only=True)
class StandbyStatus:
    """A copy of the state of a partition that another worker runs."""

    topic: str
    partition: int
    lag: int | None  # Changelog offsets that it has yet to read. None until the broker has told.
    caught_up: bool
    incoming: bool  # Whether the partition moves to this worker once the copy has caught up.


@dataclass(frozen=True, slots=True, kw_only=True)
class StepStatus:
    name: str
    kind: str
    next: tuple[str, ...] = ()
    counted: bool = True  # False for a merge whose `done` and `rate` are not known.
    done: int = 0
    failed: int = 0  # Attempts.
    retried: int = 0
    given_up: int = 0
    late: int = 0
    missed: int = 0  # Records for which a join found no match.
    superseded: int = 0  # A source's records that a newer one of their key made needless.
    checkpoints_stored: int = 0
    checkpoints_reused: int = 0  # Calls that a stored result made needless.
    rate: float = 0
    failure_rate: float = 0
    running: int = 0
    waiting: int = 0  # Records that are first of their key.
    behind: int = 0  # Records that wait for an earlier one of their key, which is at this step.
    concurrency: int | None = None  # Its own limit, if it has one.
    open_breakers: int = 0
    latency: float | None = None  # The mean. A plain function on the loop is not timed.
    latency_p99: float | None = None  # The bound of the histogram's bucket.
    last_error: str | None = None  # Only its type.


@dataclass(frozen=True, slots=True, kw_only=True)
class TenantStatus:
    """A tenant's records in memory. Those that are parked are counted by partition."""

    name: str  # Printable, and of bounded length.
    running: int = 0
    waiting: int = 0
    paused_by: str | None = None  # The step at which it reached `failure_limit`.


@dataclass(frozen=True, slots=True, kw_only=True)
class Status:
    group: str
    verdict: Verdict
    healthy: bool
    ready: bool
    workers: int  # In the group.
    finished: int  # Records and timers, since this worker started. A record counts once, before any key_by.
    repartitioned: int = 0  # Records that have finished behind a key_by.
    sent: int = 0  # Records that `app.send` and `ctx.send` have written.
    queries_answered: int = 0  # Other workers' requests for a key, or for a page of a scan.
    rate: float
    backlog: int
    lag: int
    backlog_known: bool = True  # If not, `backlog` and `lag` cover only what the broker has told so far.
    running: int
    concurrency: int
    buffered: int
    buffer_records: int
    loop_load: float  # From 0 to 1.
    build: Literal["compiled", "plain"] = "plain"  # Whether the core was compiled, or runs as Python.
    rebalances: int
    steps: tuple[StepStatus, ...]
    partitions: tuple[PartitionStatus, ...]
    standbys: tuple[StandbyStatus, ...] = ()
    controls: tuple[Control, ...] = ()  # Those in force, oldest first.
    tenants: tuple[TenantStatus, ...] = ()  # Up to twenty that are paused, then the twenty with the most records.
    active_tenants: int = 0  # All that have records in memory.
    paused_tenants: int = 0  # All that have reached `failure_limit`.
    history: tuple[tuple[int, float, int, int], ...]  # (epoch seconds, rate, backlog, lag), for five minutes.
