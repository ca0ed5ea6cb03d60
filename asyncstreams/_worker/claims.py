"""Finds the idle tasks that another worker has fenced and committed for.

A worker that was frozen during a takeover can finish it when it wakes, though the task has a new owner by then. A busy
owner learns of that at its next write. An idle one never would, and the intruder's last commit would stand, with a
watermark that can keep windows downstream from closing.
"""

from contextlib import suppress

from asyncstreams._broker.protocol import Broker, Unavailable
from asyncstreams._task.lifecycle import TaskLifecycle
from asyncstreams._worker.membership import Membership


async def check_claims(broker: Broker, membership: Membership) -> None:
    idle = {each: dict(each.committer.stored) for each in membership.lifecycles.values() if _is_idle(each)}
    if not idle:
        return
    with suppress(Unavailable):
        found = await broker.committed([partition for lifecycle in idle for partition in lifecycle.feeds])
        for lifecycle, stored in idle.items():
            differs = any(found.get(partition) != stored.get(partition) for partition in lifecycle.feeds)
            if differs and lifecycle.committer.stored == stored and lifecycle.driver and membership.stable.is_set():
                lifecycle.committer.doubt(lifecycle.driver)


def _is_idle(lifecycle: TaskLifecycle) -> bool:
    """The group itself refuses an intruder's commit for a task that has no transactions."""
    return lifecycle.stage.transactional and lifecycle.task is not None and not lifecycle.task.dirty
