"""Ends the waits for a retry or a breaker."""

import asyncio
from contextlib import suppress
from functools import partial

from asyncstreams._calls.call import Call
from asyncstreams._core.job import Job, Wait
from asyncstreams._formats.attempts import Waiting
from asyncstreams._formats.rows import ParkedQueue
from asyncstreams._task.context import Capacity
from asyncstreams._task.driver import TaskDriver
from asyncstreams._task.lifecycle import TaskLifecycle
from asyncstreams._task.parking import Parking
from asyncstreams._worker.controls.selection import Selection
from asyncstreams._worker.membership import Membership


async def retry_now(capacity: Capacity, membership: Membership, lifecycle: TaskLifecycle, selection: Selection) -> None:
    """Waits that were stored outlast a move, so a task that is being taken over is waited for."""
    while (driver := lifecycle.driver) is None or _is_recovering(driver):
        if membership.lifecycles.get(lifecycle.id) is not lifecycle:
            return
        await asyncio.sleep(0.1)
    waiting = [job for job in driver.jobs() if _is_job_selected(driver, selection, job)]
    for job in waiting:
        _ring(capacity, job)
    if driver.parking and driver.parking.count:
        driver.background.start(_wake(driver, driver.parking, selection))


def _is_job_selected(driver: TaskDriver, selection: Selection, job: Job) -> bool:
    """A record whose wait was taken over waits at its source, and not at the step where it failed."""
    if job.operator and selection.has(job, job.operator):
        return True
    if driver.parking is None or job.waits_for is not Wait.RETRY:
        return False
    return _failed_at(driver.parking.attempts.of(job)) in selection.steps


def _failed_at(waiting: Waiting | None) -> str | None:
    return waiting.attempts[-1].step if waiting and waiting.attempts else None


def _is_recovering(driver: TaskDriver) -> bool:
    """Whether records with stored waits are still to come, and there is room for them."""
    return driver.parking is not None and driver.task.recovering


def _ring(capacity: Capacity, job: Job) -> None:
    if job.operator is None:
        return
    for each in (job.operator.carrier(job), *job.operator.stand_ins(job)):
        if each.waits_for is Wait.RETRY or each.waits_for is Wait.BREAKER:
            _probe(each)
    capacity.runners.retry_timers.ring_now(job)
    capacity.runners.retry_timers.ring_now(job.operator.carrier(job))


def _probe(job: Job) -> None:
    """An open breaker lets one call through, whose success frees the rest."""
    step = job.operator
    if isinstance(step, Call) and step.gate and step.gate.circuits and step.gate.circuits.open:
        with suppress(Exception):  # The breaker's `key` fails again in the job's turn, where that is handled.
            step.gate.circuits.probe_now(step.breaker_key(job.item), job)


async def _wake(driver: TaskDriver, parking: Parking, selection: Selection) -> None:
    for key in selection.keys:
        await parking.wake(key)
    if not selection.keys:
        await parking.wake(wanted=partial(_is_selected, driver, selection))


def _is_selected(driver: TaskDriver, selection: Selection, key: bytes, queue: ParkedQueue) -> bool:
    failed_at = _failed_at(queue.waiting)
    in_topic = any(each.origin.topic in selection.topics for each in driver.task.queues)
    return selection.whole_app or in_topic or failed_at in selection.steps or queue.tenant in selection.tenants
