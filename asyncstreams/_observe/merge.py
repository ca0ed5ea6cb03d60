"""One status for the workers of `--workers`."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, get_args

from asyncstreams._observe.meter import COUNTERS
from asyncstreams._observe.status import Kind, Status, StepStatus, TenantStatus, Verdict
from asyncstreams._observe.tenants import MOST_LISTED
from asyncstreams._observe.text import counted

_WORKER_SUMS = (
    "finished",
    "repartitioned",
    "sent",
    "queries_answered",
    "rate",
    "backlog",
    "lag",
    "running",
    "concurrency",
    "buffered",
    "buffer_records",
    "active_tenants",
    "paused_tenants",
)
_STEP_SUMS = (*COUNTERS, "rate", "failure_rate", "running", "waiting", "behind")


def merge(workers: Sequence[Status | None]) -> Status | None:
    """None stands for a worker that is down. The verdict is the most pressing of all."""
    if not (up := [status for status in workers if status]):
        return None
    steps: dict[str, list[StepStatus]] = {}
    for step in (step for status in up for step in status.steps):
        steps.setdefault(step.name, []).append(step)
    partitions = (each for status in up for each in status.partitions)
    return replace(
        up[0],
        verdict=_verdict(workers),
        healthy=all(status.healthy for status in up),
        ready=all(status and status.ready for status in workers),
        backlog_known=all(status and status.backlog_known for status in workers),
        workers=max(status.workers for status in up),
        loop_load=max(status.loop_load for status in up),
        rebalances=max(status.rebalances for status in up),
        steps=tuple(map(_step, steps.values())),
        partitions=tuple(sorted(partitions, key=lambda each: (each.topic, each.partition))),
        standbys=tuple(each for status in up for each in status.standbys),
        tenants=_tenants(up),
        history=_history(up),
        **_sums(up, _WORKER_SUMS),
    )


def _sums(parts: Sequence[object], names: Sequence[str]) -> dict[str, Any]:
    return {name: sum(getattr(part, name) for part in parts) for name in names}


def _verdict(workers: Sequence[Status | None]) -> Verdict:
    down = Verdict("starting", "It is down, or does not answer.", "If that lasts, see the log.")
    verdicts = [status.verdict if status else down for status in workers]
    at, verdict = min(enumerate(verdicts, 1), key=lambda pair: get_args(Kind).index(pair[1].kind))
    if verdict.kind == "none":
        given_up = sum(step.given_up for status in workers if status for step in status.steps)
        losses = f" They have given up {counted(given_up, 'record')} since they started." if given_up else ""
        return replace(verdict, summary=f"Nothing limits these workers: they keep up.{losses}")
    return replace(verdict, summary=f"Worker {at}: {verdict.summary}")


def _step(parts: list[StepStatus]) -> StepStatus:
    timed = [(part.latency, part.rate or 1e-9) for part in parts if part.latency is not None]
    return replace(
        parts[0],
        concurrency=sum(part.concurrency or 0 for part in parts) or None,
        open_breakers=max(part.open_breakers for part in parts),
        latency=sum(mean * rate for mean, rate in timed) / sum(rate for _, rate in timed) if timed else None,
        latency_p99=max(part.latency_p99 or 0 for part in parts) or None,
        last_error=next((part.last_error for part in parts if part.last_error), None),
        **_sums(parts, _STEP_SUMS),
    )


def _tenants(workers: list[Status]) -> tuple[TenantStatus, ...]:
    by_name: dict[str, list[TenantStatus]] = {}
    for tenant in (tenant for status in workers for tenant in status.tenants):
        by_name.setdefault(tenant.name, []).append(tenant)
    merged = [
        TenantStatus(
            name=name,
            paused_by=next((part.paused_by for part in parts if part.paused_by), None),
            **_sums(parts, ("running", "waiting")),
        )
        for name, parts in by_name.items()
    ]
    merged.sort(key=lambda tenant: -tenant.running - tenant.waiting)
    paused = [tenant for tenant in merged if tenant.paused_by]
    return tuple(dict.fromkeys(paused[:MOST_LISTED] + merged[:MOST_LISTED]))


def _history(workers: list[Status]) -> tuple[tuple[int, float, int, int], ...]:
    """Workers take readings at their own moments and now and then skip a second, so each one's last reading stands."""
    readings = sorted((point[0], at, point) for at, status in enumerate(workers) for point in status.history)
    latest, merged = {}, {}
    for second, at, point in readings:
        latest[at] = point
        _, rates, backlogs, lags = zip(*latest.values(), strict=True)
        merged[second] = (second, sum(rates), sum(backlogs), sum(lags))
    return tuple(merged.values())[-max(len(status.history) for status in workers) :]
