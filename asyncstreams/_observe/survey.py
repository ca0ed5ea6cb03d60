"""The steps and partitions of a status, from the runtime's own objects."""

from bisect import bisect_left
from collections.abc import Iterator, Mapping
from itertools import pairwise

from asyncstreams._broker.protocol import Partition
from asyncstreams._calls.call import Call
from asyncstreams._core.inputs import InputQueue
from asyncstreams._observe.meter import Counts, Reading, operators_of
from asyncstreams._observe.offsets import Offsets
from asyncstreams._observe.snapshot import JobSnapshot
from asyncstreams._observe.status import PartitionStatus, StandbyStatus, StepStatus
from asyncstreams._plan import Node, Stage
from asyncstreams._task.driver import TaskDriver
from asyncstreams._task.lifecycle import TaskLifecycle
from asyncstreams._worker.followers import Followers
from asyncstreams._worker.worker import Worker

_CELLS = 96


def steps(worker: Worker, snapshot: JobSnapshot, now: Reading, then: Reading) -> Iterator[StepStatus]:
    span = now.at - then.at
    for stage in worker.plan.stages:
        for node in stage.nodes:
            counts, before = now.steps[node.name], then.steps.get(node.name, Counts())
            operators = operators_of(worker, node)
            given_up_on = next(filter(None, (each.given_up_on for each in operators)), None)
            calls = [operator for operator in operators if isinstance(operator, Call)]
            gate = calls[0].gate if calls else None
            error = next(filter(None, (each.last_error for each in calls)), None)
            heads = sum(count for (step, _), count in snapshot.by_step.items() if step == node.name)
            running = snapshot.by_step[node.name, "running"]
            latency, p99 = counts.latency_since(before)
            yield StepStatus(
                name=node.name,
                kind=node.kind,
                next=_following(stage, node),
                counted=counts.is_known,
                done=counts.done,
                failed=counts.failed,
                retried=counts.retried,
                given_up=counts.given_up,
                late=counts.late,
                missed=counts.missed,
                superseded=counts.superseded,
                checkpoints_stored=counts.checkpoints_stored,
                checkpoints_reused=counts.checkpoints_reused,
                rate=(counts.done - before.done) / span if span else 0,
                failure_rate=(counts.failed - before.failed) / span if span else 0,
                running=running,
                waiting=heads - running,
                behind=sum(count for (step, _), count in snapshot.behind.items() if step == node.name),
                concurrency=gate.permits
                if gate and (gate.override or node.policy.concurrency or node.policy.run_in)
                else None,
                open_breakers=len(gate.circuits.open) if gate and gate.circuits else 0,
                latency=latency,
                latency_p99=p99,
                last_error=type(error).__name__ if error else given_up_on,
            )


def _following(stage: Stage, node: Node) -> tuple[str, ...]:
    if reader := stage.feeds.get(node.topic or ""):
        return tuple(each.name for each, entry in reader.entries if node.topic in entry.topics)
    joins = (other for other in stage.nodes if other.beside is node and other.beside.beside is not other)
    return tuple(dict.fromkeys(each.name for each in (*node.children, *joins)))


def standbys(followers: Followers) -> tuple[StandbyStatus, ...]:
    awaited = set(followers.awaited)
    return tuple(
        StandbyStatus(
            topic=task.topic, partition=task.number, lag=each.lag, caught_up=each.warm, incoming=task in awaited
        )
        for task, each in sorted(followers.by_task.items())
    )


def partitions(
    lifecycle: TaskLifecycle, snapshot: JobSnapshot, offsets: Mapping[Partition, Offsets]
) -> Iterator[PartitionStatus]:
    """Leaves out the private topics of replays, while they have nothing to do."""
    queues = {queue.partition: queue for queue in lifecycle.task.queues} if lifecycle.task else {}
    restore = lifecycle.restoring
    for partition, feed in lifecycle.feeds.items():
        known = offsets.get(partition)
        if feed.replays and not (known and known.backlog):
            continue
        if lifecycle.driver and known:
            yield _active(lifecycle.driver, queues[partition], snapshot, known)
            continue
        yield PartitionStatus(
            topic=partition.topic,
            partition=partition.number,
            state="restoring" if restore else "starting",
            restored=min(1, restore.done / max(1, restore.total)) if restore else None,
            **_numbers(known) if known else {},  # type: ignore[arg-type]
        )


def _numbers(known: Offsets) -> dict[str, int]:
    return {name: getattr(known, name) for name in ("committed", "position", "end", "lag", "backlog", "parked")}


def _active(driver: TaskDriver, queue: InputQueue, snapshot: JobSnapshot, known: Offsets) -> PartitionStatus:
    unfinished = queue.tracker.unfinished
    running = [offset for offset, job in unfinished.items() if job in snapshot.called_at]
    unparked = (
        [job for job in driver.parking.loaded.values() if job.partition == queue.partition] if driver.parking else []
    )
    oldest = min(unparked, key=lambda job: job.record.offset if job.record else 0, default=None)
    oldest = oldest or next(iter(unfinished.values()), None)
    return PartitionStatus(
        topic=queue.partition.topic,
        partition=queue.partition.number,
        state="active",
        running=len(running),
        waiting=len(unfinished) - len(running),
        oldest=snapshot.describe(oldest) if oldest else None,
        stuck=tuple(map(snapshot.describe, snapshot.stuck.get(queue.partition, ()))),
        window=_window(list(unfinished), running, known.position),
        **_numbers(known),
    )


def _window(unfinished: list[int], running: list[int], position: int) -> tuple[tuple[int, int, int], ...]:
    if not unfinished:
        return ()
    span = position - unfinished[0]
    count = min(_CELLS, span)
    cells = []
    for low, high in pairwise(unfinished[0] + span * at // count for at in range(count + 1)):
        held, calls = (bisect_left(each, high) - bisect_left(each, low) for each in (unfinished, running))
        cells.append((high - low - held, calls, held - calls))
    return tuple(cells)
