"""What asyncstreams aims for. Most targets are ratios between two rows, since rates follow the machine."""

from dataclasses import dataclass

from benchmarks.results import Results
from benchmarks.workloads import (
    APP_LIMIT,
    FIXED_CONCURRENCIES,
    FRAMEWORKS,
    HEADLINE,
    OURS,
    RELEASE,
    RELEASE_COMMIT,
    UNCOMPILED,
    Case,
)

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
    summed: bool = False  # The base is the sum of its rows.

    @property
    def compared(self) -> tuple[Row, ...]:
        return self.rows + (self.base if isinstance(self.base, tuple) else ())

    def measure(self, results: Results) -> float | None:
        value = self._highest(results, self.rows)
        base = self._base(results)
        return None if value is None or not base else value / base

    def verdict(self, results: Results) -> str:
        verdict = self._judge(results)
        if verdict and self.measure(results) is not None and not results.measured_together(self.compared):
            return f"{verdict}, across separate benchmarks"
        return verdict

    def _judge(self, results: Results) -> str:
        value = self.measure(results)
        if any(results.failure(*row) for row in self.rows):
            return "**failed**"
        if value is None:
            return "not measured"
        if self.low is None and self.high is None:
            return ""
        if (self.low is not None and value < self.low) or (self.high is not None and value > self.high):
            return "**missed**" + (", above the minimum" if self.minimum and value >= self.minimum else "")
        absent = sum(results.median(self.metric, *row) is None for row in self.compared)
        return f"met, with {absent} of its rows not measured" if absent else "met"

    def _base(self, results: Results) -> float | None:
        if not isinstance(self.base, tuple):
            return self.base
        if not self.summed:
            return self._highest(results, self.base)
        medians = [results.median(self.metric, *row) for row in self.base]
        return None if None in medians else sum(medians)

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


def _no_dearer(workload: str) -> Target:
    title = f"{workload}: CPU per record against Kafka Streams"
    return Target(title, "cpu_us", _on(workload), _on(workload, "kafka-streams"), high=1)


def _uncompiled(workload: str, low: float) -> Target:
    title = f"Not compiled: rate against {RELEASE_COMMIT}, on {workload}"
    return Target(title, "rate", _on(workload, UNCOMPILED), _on(workload, RELEASE), low)


def _memory(what: str, *workloads: str) -> Target:
    rows = tuple((workload, OURS) for workload in workloads)
    return Target(f"Memory: {what}", "memory_mb", rows, high=150, unit="MB")


TARGETS = (
    _beats("steady", "the loop", ("confluent",), 1),
    _beats("tail", "the loop", ("confluent",), 1.6),
    Target("flaky: rate against our own steady", "rate", _on("flaky"), _on("steady"), low=0.9),
    _beats("noop", "the loop", ("confluent",), 1.1),
    _beats("plain", "the loop", ("confluent",), 1),
    _beats("plain", "Kafka Streams", ("kafka-streams",), 1),
    _beats("http", "the loop", ("confluent",), 0.95),
    Target(
        "count: CPU per record against Kafka Streams", "cpu_us", _on("count"), _on("count", "kafka-streams"), high=0.8
    ),
    _beats("window", "Kafka Streams", ("kafka-streams",), 1.3),
    _no_dearer("table-join"),
    _no_dearer("regrouping"),
    _no_dearer("foreign-join"),
    Target(
        "typical: CPU per record against steady's and count's together",
        "cpu_us",
        _on("typical"),
        _on("steady") + _on("count"),
        high=1.25,
        summed=True,
    ),
    Target("live: p99 against the floor", "p99_ms", _on("live"), _on("live", "floor"), high=1.1),
    Target("crash: repeated records", "repeated", _on("crash"), high=0, unit=""),
    _variant("Exactly-once against at-least-once, on steady", "steady", "exactly-once", 0.95),
    _variant("Metrics and status scraped against off, on steady", "steady", "metrics", 0.95),
    _variant("`timeout` and `retry` on against off, on steady", "steady", "guarded", 0.95),
    _growth("100,000 keys against 10,000", "steady", "keys-100k"),
    _growth("100,000 stored keys against 10,000", "count", "count-100k"),
    _growth("100,000 open windows against 10,000, all busy", "window", "window-100k"),
    _growth("100,000 timers against 10,000, all busy", "timers", "timers-100k"),
    _growth("10,000 calls in flight against 1,000", "calls-1k", "calls-10k"),
    _growth("100,000 calls in flight against 10,000", "calls-10k", "calls-100k"),
    _memory("the most on any workload of the first table", *HEADLINE),
    _memory("100,000 open windows", "window-100k"),
    _uncompiled("steady", 1),
    _uncompiled("count", 1),
    _uncompiled("noop", 0.6),
    _uncompiled("plain", 0.6),
)
TARGET_CASES = frozenset(Case(*row) for target in TARGETS for row in target.compared)

# Only the whole benchmark measures these.
COMPARISONS = (
    _beats("steady", "the floor", ("floor",), 0.9, 0.7),
    _beats("steady", "the best framework", FRAMEWORKS, 1),
    _beats("tail", "the floor", ("floor",), 0.95, 0.85),
    _beats("plain", "Quix Streams", ("quix",), 3),
    _beats("count", "Quix Streams", ("quix",), 1.5, 1),
    _beats("window", "Quix Streams", ("quix",), 4, 2),
    _variant("Exactly-once against at-least-once, on tail", "tail", "exactly-once", 0.95),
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
    Target("Memory: ten times the backlog", "memory_mb", _on("tail"), _on("backlog-tenth"), high=1.1),
    Target(
        "Memory: ten million stored keys against one million", "memory_mb", _on("state-10m"), _on("state-1m"), high=1.1
    ),
    _growth("200 partitions against 20", "partitions-20", "partitions-200"),
    _growth("ten times the backlog", "backlog-tenth", "tail"),
    _growth("ten million stored keys against one million", "state-1m", "state-10m"),
    _growth("1,000-byte values against 100", "steady", "values-1000", high=None),
    _growth("100,000 open windows against 10,000, the same keys busy", "window", "window-idle"),
    _growth("100,000 timers against 10,000, the same keys busy", "timers", "timers-idle"),
)
