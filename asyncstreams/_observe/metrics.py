"""Prometheus metrics, made from a status when they are scraped. No label holds a key, a tenant or an error's text."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, get_args

from prometheus_client import REGISTRY, CollectorRegistry, Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.registry import Collector

from asyncstreams._calls.call import LATENCY_BOUNDS
from asyncstreams._observe.meter import Reading
from asyncstreams._observe.status import Kind, Status

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_SAID_BY_OTHERS = ("silent_worker", "missing_worker")

# Each is a name, the attribute that it shows, and its help. A name that ends in _total is a counter's.
_OF_WORKER = (
    ("finished_total", "finished", "Records and timers finished. A record counts once, before any key_by."),
    ("repartitioned_total", "repartitioned", "Records finished behind a key_by."),
    ("sent_total", "sent", "Records that app.send and ctx.send have written."),
    ("rebalances_total", "rebalances", "Rebalances that this worker has been through."),
    ("ready", "ready", "1 once the worker is in its group and has restored its state."),
    ("group_workers", "workers", "Workers in the group."),
    ("running_calls", "running", "Slots in use."),
    ("running_calls_limit", "concurrency", "The concurrency setting."),
    ("buffered_records", "buffered", "Unfinished records in memory."),
    ("buffered_records_limit", "buffer_records", "The buffer_records setting."),
    ("active_tenants", "active_tenants", "Tenants that have records in memory."),
    ("paused_tenants", "paused_tenants", "Tenants that have reached failure_limit."),
    ("loop_busy_ratio", "loop_load", "The share of the time in which the event loop is not idle."),
)
_OF_STEP = (
    ("step_done_total", "done", "Values that the step has handled."),
    ("step_failures_total", "failed", "Failed attempts."),
    ("step_retries_total", "retried", "Attempts that were put off, to be made again."),
    ("step_given_up_total", "given_up", "Records that were dead-lettered or skipped."),
    ("step_late_total", "late", "Records that came too late for their window or join."),
    ("step_missed_total", "missed", "Records for which a join found no match."),
    ("step_superseded_total", "superseded", "Records of a source that a newer one of their key made needless."),
    ("step_checkpoints_stored_total", "checkpoints_stored", "Results that were stored as checkpoints."),
    ("step_checkpoints_reused_total", "checkpoints_reused", "Calls that a stored result made needless."),
    ("step_running_records", "running", "Records in a call of the step."),
    ("step_waiting_records", "waiting", "Records that are first of their key and wait at the step."),
    ("step_behind_records", "behind", "Records that wait for an earlier one of their key, which is at the step."),
    ("step_concurrency_limit", "concurrency", "The step's own limit on calls."),
    ("step_open_breakers", "open_breakers", "Open breakers of the step."),
)
_OF_PARTITION = (
    ("backlog_records", "backlog", "Records still to do. Scale on this."),
    ("committed_lag_records", "lag", "Offsets from the committed one to the end. One stuck record inflates it."),
    ("parked_records", "parked", "Records in the queues of overflow=park."),
    ("restore_ratio", "restored", "How far a restore is."),
)


class _Families(Collector):
    def __init__(self, families: Iterable[Metric]) -> None:
        self._families = list(families)

    def collect(self) -> list[Metric]:
        return self._families


def exposition(status: Status, reading: Reading) -> bytes:
    """The worker's metrics, then those of prometheus-client's default registry: the process's, and the user's own."""
    return _text(_families(status, reading)) + generate_latest(REGISTRY)


def combine(expositions: Mapping[int, bytes]) -> bytes:
    """Tells workers apart by a label, since a sum of counters would fall whenever one of them restarts."""
    families: dict[str, Metric] = {}
    for worker, text in expositions.items():
        for family in text_string_to_metric_families(text.decode()):
            merged = families.setdefault(family.name, Metric(family.name, family.documentation, family.type))
            merged.samples += [each._replace(labels=each.labels | {"worker": str(worker)}) for each in family.samples]
    return _text(families.values())


def _text(families: Iterable[Metric]) -> bytes:
    registry = CollectorRegistry()
    registry.register(_Families(families))
    return generate_latest(registry)


def _families(status: Status, reading: Reading) -> Iterator[Metric]:
    group = status.group
    steps = {(group, step.name): step for step in status.steps if step.counted}
    partitions = {(group, each.topic, str(each.partition)): each for each in status.partitions}
    by_step, by_partition = ["group", "step"], ["group", "topic", "partition"]
    for table, labels, subjects in (
        (_OF_WORKER, ["group"], {(group,): status}),
        (_OF_STEP, by_step, steps),
        (_OF_PARTITION, by_partition, partitions),
    ):
        for name, attribute, about in table:
            yield _family(name, about, labels, {key: getattr(each, attribute) for key, each in subjects.items()})
    active = {key: each for key, each in partitions.items() if each.state == "active"}
    ages = {key: each.oldest.age if each.oldest else 0 for key, each in active.items()}
    yield _family("oldest_unfinished_age_seconds", "How long the oldest record has been in hand.", by_partition, ages)
    lags = {(group, each.topic, str(each.partition)): each.lag for each in status.standbys}
    yield _family("standby_lag_records", "Changelog offsets that a standby copy has yet to read.", by_partition, lags)
    verdicts = {(group, kind): kind == status.verdict.kind for kind in get_args(Kind) if kind not in _SAID_BY_OTHERS}
    yield _family("verdict", "1 for what limits the worker.", ["group", "kind"], verdicts)
    latencies = HistogramMetricFamily("asyncstreams_step_duration_seconds", "How long calls took.", labels=by_step)
    for name, counts in reading.steps.items():
        if counts.calls:
            buckets = [*zip(map(str, map(float, LATENCY_BOUNDS)), counts.at_most, strict=True), ("+Inf", counts.calls)]
            latencies.add_metric([group, name], buckets, counts.seconds)
    yield latencies


def _family(name: str, about: str, labels: list[str], values: Mapping[Any, float | None]) -> Metric:
    kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
    family = kind(f"asyncstreams_{name}", about, labels=labels)
    for key, value in values.items():
        if value is not None:
            family.add_metric(key, value)
    return family
