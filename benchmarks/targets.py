"""What asyncstreams aims for. Most targets are ratios between two rows, since rates follow the machine."""

from dataclasses import dataclass

from benchmarks.results import Results
from benchmarks.workloads import APP_LIMIT, BATCHED, FIXED_CONCURRENCIES, FRAMEWORKS, HEADLINE, OURS

Row = tuple[str, str]  # A workload and a contender.


@dataclass(frozen=True)
class Target:
    """The highest `metric` among `rows`, divided by `base`: a number, or the highest among other rows."""

    title: str
    metric: str
    rows: tuple[Row, ...]
    base: tuple[Row, ...] | float = 1
    low: float | None = None
    high: float | None = None
    minimum: float | None = None  # What is acceptable short of `low`.
    unit: str = "x"

    def measure(self, results: Results) -> float | None:
        value = self._highest(results, self.rows)
        base = self._highest(results, self.base) if isinstance(self.base, tuple) else self.base
        return None if value is None or not base else value / base

    def verdict(self, results: Results) -> str:
        value = self.measure(results)
        if any(results.failure(*row) for row in self.rows):
            return "**failed**"
        if value is None:
            return "not measured"
        if self.low is None and self.high is None:
            return ""
        if (self.low is not None and value < self.low) or (self.high is not None and value > self.high):
            return "**missed**" + (", above the minimum" if self.minimum and value >= self.minimum else "")
        compared = self.rows + (self.base if isinstance(self.base, tuple) else ())
        absent = sum(results.median(self.metric, *row) is None for row in compared)
        return f"met, with {absent} of its rows not measured" if absent else "met"

    def _highest(self, results: Results, rows: tuple[Row, ...]) -> float | None:
        medians = [results.median(self.metric, *row) for row in rows]
        return max((median for median in medians if median is not None), default=None)


def _on(workload: str, *contenders: str) -> tuple[Row, ...]:
    return tuple((workload, contender) for contender in contenders or (OURS,))


def _beats(workload: str, who: str, rivals: tuple[str, ...], low: float | None, minimum: float | None = None) -> Target:
    return Target(f"{workload}: rate against {who}", "rate", _on(workload), _on(workload, *rivals), low, None, minimum)


def _variant(title: str, workload: str, variant: str, low: float | None, minimum: float | None = None) -> Target:
    return Target(title, "rate", _on(workload, f"{OURS}-{variant}"), _on(workload), low, None, minimum)


def _growth(what: str, small: str, large: str, high: float | None = 1.3) -> Target:
    return Target(f"CPU per record: {what}", "cpu_us", _on(large), _on(small), high=high)


TARGETS = (
    _beats("steady", "the floor", ("floor",), 0.9, 0.7),
    _beats("steady", "the best framework", FRAMEWORKS, 1),
    _beats("tail", "the floor", ("floor",), 0.95, 0.85),
    _beats("tail", "the best batched loop", BATCHED, 1.5),
    Target("flaky: rate against our own steady", "rate", _on("flaky"), _on("steady"), low=0.8),
    Target("live: p99 against the floor", "p99_ms", _on("live"), _on("live", "floor"), high=1.25),
    Target("crash: repeated records", "repeated", _on("crash"), high=0, unit=""),
    _beats("noop", "the floor", ("floor",), 0.8),
    Target("noop: rate against Quix Streams on plain", "rate", _on("noop"), _on("plain", "quix"), low=2),
    _beats("plain", "Quix Streams", ("quix",), 3),
    Target("plain: rate against the floor on noop", "rate", _on("plain"), _on("noop", "floor"), low=1),
    _beats("plain", "the confluent-kafka loop", ("confluent",), 1),
    _beats("plain", "Kafka Streams", ("kafka-streams",), 1),
    _beats("count", "Quix Streams", ("quix",), 1.5, 1),
    _beats("window", "Quix Streams", ("quix",), 4, 2),
    _beats("http", "the floor", ("floor",), None),
    _variant("Exactly-once against at-least-once, on steady", "steady", "exactly-once", 0.9, 0.8),
    _variant("Exactly-once against at-least-once, on tail", "tail", "exactly-once", 0.9, 0.8),
    _variant("`timeout` and `retry` on against off, on steady", "steady", "guarded", 0.9),
    _variant("Metrics and status scraped against off, on steady", "steady", "metrics", 0.95),
    _variant("A blocking 10 ms call in threads against serially", "blocking", "threads", 50),
    _variant("Two workers against one, on noop", "noop", "two", None),
    Target(
        "Two workers' rate against their shared limit", "rate", _on("limit", f"{OURS}-limited"), APP_LIMIT, 0.95, 1.05
    ),
    Target(
        '`concurrency="auto"` against the best fixed number',
        "rate",
        _on("overload", f"{OURS}-auto"),
        _on("overload", *FIXED_CONCURRENCIES),
        low=0.8,
    ),
    Target("Restore: time against Quix Streams", "restore_s", _on("restore"), _on("restore", "quix"), high=1),
    Target(
        "Memory: the most on any workload of the first table",
        "memory_mb",
        tuple((workload, OURS) for workload in HEADLINE),
        high=150,
        unit="MB",
    ),
    Target("Memory: ten times the backlog", "memory_mb", _on("tail"), _on("backlog-tenth"), high=1.1),
    Target(
        "Memory: ten million stored keys against one million", "memory_mb", _on("state-10m"), _on("state-1m"), high=1.1
    ),
    _growth("100,000 keys against 10,000", "steady", "keys-100k"),
    _growth("200 partitions against 20", "partitions-20", "partitions-200"),
    _growth("ten times the backlog", "backlog-tenth", "tail"),
    _growth("100,000 stored keys against 10,000", "count", "count-100k"),
    _growth("ten million stored keys against one million", "state-1m", "state-10m"),
    _growth("1,000-byte values against 100", "steady", "values-1000", high=None),
    _growth("10,000 calls in flight against 1,000", "calls-1k", "calls-10k"),
    _growth("100,000 calls in flight against 10,000", "calls-10k", "calls-100k"),
    _growth("100,000 open windows against 10,000, the same keys busy", "window", "window-idle"),
    _growth("100,000 timers against 10,000, the same keys busy", "timers", "timers-idle"),
    _growth("100,000 open windows against 10,000, all busy", "window", "window-100k"),
    _growth("100,000 timers against 10,000, all busy", "timers", "timers-100k"),
)
