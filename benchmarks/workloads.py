"""What is run, and by whom."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

OURS = "asyncstreams"
UNCOMPILED = "uncompiled"
RELEASE = "release"
RELEASE_COMMIT = "a37430b"
DRAWS = 100  # Each record carries a random draw below this, which picks its wait. The first record's draw is DRAWS.
APP_LIMIT = 5000


@dataclass(frozen=True)
class Input:
    """A topic of records. It has `records` of them, or else enough for `per_second` throughout a run."""

    per_second: int = 0
    records: int = 0
    keys: int | None = 10_000  # None gives each record a key of its own.
    partitions: int = 4
    value_bytes: int = 100
    idle_keys: int = 0  # So many further keys have one record each, ahead of the others.


@dataclass(frozen=True)
class Contender:
    label: str
    environment: str
    app: str
    flags: tuple[str, ...] = ()
    option: str = ""
    workers: int = 1
    scraped: bool = False
    least_seconds: float = 0
    batches: Mapping[str, int] = field(default_factory=dict)  # By workload, and "" for the rest.

    @property
    def is_asyncstreams(self) -> bool:
        return self.environment in (OURS, UNCOMPILED, RELEASE)

    def batch(self, workload: str) -> int:
        return self.batches.get(workload, self.batches.get("", 0))


@dataclass(frozen=True)
class Workload:
    job: str
    input: Input
    waits: tuple[float, ...]
    contenders: tuple[str, ...] = (OURS,)
    trial: Literal["timed", "drain", "live", "crash", "restore", "waves"] = "timed"
    concurrency: int = 1000
    service: tuple[float, int] | None = None  # Seconds per call, and the calls that it bears at once.
    least_seconds: float = 0  # What it takes to reach its steady state and stay there for a while.
    scraped: bool = False
    sinks: int = 1


@dataclass(frozen=True)
class Case:
    workload: str
    contender: str

    def __str__(self) -> str:
        return f"{self.workload}/{self.contender}"


def waits(usual: float, rare: float | None = None, first: float | None = None) -> tuple[float, ...]:
    return (rare or usual, *[usual] * (DRAWS - 1), first or usual)


def spread_waits(mean: float) -> tuple[float, ...]:
    """From half to one and a half times the mean, so that calls do not finish in waves."""
    return tuple(mean * (0.5 + draw / DRAWS) for draw in range(DRAWS + 1))


_ours = Contender(OURS, OURS, "asyncstreams_app")

CONTENDERS = {
    OURS: _ours,
    UNCOMPILED: replace(_ours, label="asyncstreams, not compiled", environment=UNCOMPILED),
    RELEASE: replace(_ours, label=f"asyncstreams at {RELEASE_COMMIT}", environment=RELEASE),
    "floor": Contender("Floor", "loops", "floor"),
    "confluent": Contender(
        "confluent-kafka, batched",
        "loops",
        "confluent_app",
        batches={"": 50_000, "noop": 5000, "plain": 2000, "tail": 200_000, "flaky": 200_000, "http": 10_000},
    ),
    "quix": Contender("Quix Streams", "quix", "quix_app"),
    "quix-batched": Contender(
        "Quix Streams, batched", "quix", "quix_app", batches={"": 50_000, "tail": 100_000, "http": 10_000}
    ),
    "faststream": Contender(
        "FastStream, batched", "faststream", "faststream_app", batches={"": 20_000, "tail": 100_000}
    ),
    "faust": Contender("Faust, batched", "faust", "faust_app", batches={"": 10_000, "tail": 20_000}),
    "flechtwerk": Contender("flechtwerk", "flechtwerk", "flechtwerk_app", batches={"": 10_000, "tail": 50_000}),
    "pyrallel": Contender("pyrallel", "pyrallel", "pyrallel_app"),
    "kafka-streams": Contender("Kafka Streams", "kafka-streams", "StreamsApp"),
    "asyncstreams-exactly-once": replace(_ours, label="exactly-once", flags=("--guarantee", "exactly_once")),
    "asyncstreams-guarded": replace(_ours, label="timeout and retry", option="guarded"),
    "asyncstreams-metrics": replace(_ours, label="metrics on", scraped=True),
    "asyncstreams-threads": replace(_ours, label="200 threads", option="threads"),
    "asyncstreams-two": replace(_ours, label="two workers", workers=2),
    "asyncstreams-limited": replace(_ours, label="two workers, one limit", workers=2, option=str(APP_LIMIT)),
    "asyncstreams-auto": replace(_ours, label='concurrency="auto"', option="auto", least_seconds=24),
    **{f"asyncstreams-{n}": replace(_ours, label=f"concurrency={n}", option=str(n)) for n in (50, 100, 150)},
}
FIXED_CONCURRENCIES = ("asyncstreams-50", "asyncstreams-100", "asyncstreams-150")
FRAMEWORKS = ("quix", "quix-batched", "faststream", "faust", "flechtwerk", "pyrallel", "kafka-streams")

_main = Input(per_second=800_000)
_wide = Input(per_second=300_000, keys=100_000)
_busy_few = Input(per_second=300_000, idle_keys=90_000)
_distinct = Input(per_second=120_000, keys=None)
_none, _steady, _tail = waits(0), waits(0.01), waits(0.01, rare=1)
_async_peers = ("faststream", "faust", "flechtwerk", "pyrallel")
_eos = "asyncstreams-exactly-once"
_builds = (OURS, UNCOMPILED, RELEASE)
_million = Input(records=1_000_000, keys=None)

# A benchmark that is short of time repeats the earlier workloads first.
WORKLOADS = {
    "steady": Workload(
        "copy",
        _main,
        _steady,
        (*_builds, "confluent", _eos, "asyncstreams-guarded", "asyncstreams-metrics", "floor", *FRAMEWORKS),
    ),
    "flaky": Workload("flaky", _main, _steady, (OURS, "floor", "confluent")),
    "typical": Workload("typical", _main, _steady, (OURS, RELEASE), scraped=True, sinks=2),
    "count": Workload("count", _main, _none, (*_builds, "kafka-streams", "quix")),
    "plain": Workload("plain", _main, _none, (*_builds, "confluent", "kafka-streams", "quix")),
    "noop": Workload("copy", _main, _none, (*_builds, "confluent", "floor", *_async_peers, "asyncstreams-two")),
    "window": Workload("window", _main, _none, (OURS, "kafka-streams", "quix")),
    "tail": Workload("copy", _main, _tail, (OURS, "confluent", "floor", _eos, "quix-batched", *_async_peers)),
    "http": Workload("http", _main, _none, (OURS, "confluent", "floor", "quix-batched"), service=(0.01, 10_000)),
    "live": Workload(
        "copy", Input(records=1), _tail, (OURS, "floor", "confluent", "quix-batched", "flechtwerk", "pyrallel"), "live"
    ),
    "crash": Workload(
        "copy", Input(records=60_000), waits(0.01, rare=1, first=8), (OURS, "floor", "confluent"), "crash"
    ),
    "table-join": Workload("table_join", Input(per_second=300_000), _none, (OURS, "kafka-streams")),
    "regrouping": Workload("regrouping", Input(records=400_000), _none, (OURS, "kafka-streams"), "waves"),
    "foreign-join": Workload(
        "foreign_join", Input(records=300_000, keys=None), _none, (OURS, "kafka-streams"), "waves"
    ),
    "timers": Workload("timers", _main, _none),
    "keys-100k": Workload("copy", _wide, _steady),
    "count-100k": Workload("count", _wide, _none, least_seconds=8),
    "window-100k": Workload("window", _wide, _none, least_seconds=8),
    "timers-100k": Workload("timers", _wide, _none, least_seconds=8),
    "calls-1k": Workload("copy", _distinct, spread_waits(0.03)),
    "calls-10k": Workload("copy", _distinct, spread_waits(0.3), concurrency=10_000),
    "calls-100k": Workload("copy", _distinct, spread_waits(3), concurrency=100_000, least_seconds=14),
    "limit": Workload("limited", _main, _steady, ("asyncstreams-limited",), least_seconds=12),
    "overload": Workload("http", _main, _none, ("asyncstreams-auto", *FIXED_CONCURRENCIES), service=(0.04, 100)),
    "blocking": Workload("plain", Input(25_000, partitions=1), _steady, (OURS, "asyncstreams-threads")),
    "backlog-tenth": Workload("copy", Input(_main.per_second // 10), _tail),
    "window-idle": Workload("window", _busy_few, _none, least_seconds=16),
    "timers-idle": Workload("timers", _busy_few, _none, least_seconds=16),
    "partitions-20": Workload("copy", Input(120_000, partitions=20), _steady),
    "partitions-200": Workload("copy", Input(120_000, partitions=200), _steady),
    "values-1000": Workload("copy", Input(120_000, value_bytes=1000), _steady),
    "restore": Workload("keep", _million, _none, (OURS, "quix"), "restore"),
    "state-1m": Workload("count", _million, _none, trial="drain"),
    "state-10m": Workload("count", Input(records=10_000_000, keys=None), _none, trial="drain"),
}
HEADLINE = ("noop", "plain", "steady", "tail", "flaky", "http", "count", "window", "typical", "live", "crash")
