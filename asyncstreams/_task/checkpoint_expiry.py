"""Deletes the checkpoints that no record will: those of old dead letters, and those whose record never came back.

A record stays away if an operator moves its offset on, or a deploy without checkpoints finishes it.
"""

from asyncstreams._calls.checkpoint_rows import TaskCheckpoints, key_of
from asyncstreams._core.task import Task
from asyncstreams._formats.rows import CHECKPOINT, LETTER
from asyncstreams._state.local import LocalState
from asyncstreams._task.checkpoint_reads import RECORDS_A_READ
from asyncstreams._task.context import WorkerContext

_DAY = 86_400_000
_KEPT = (7 * _DAY, 90 * _DAY)  # The least and the most. Between them, as long as Kafka keeps a dead letter.
_FIRST_LOOK = 60
_LOOK_EVERY = 3600


class CheckpointExpiry:
    def __init__(self, context: WorkerContext, task: Task, state: LocalState, checkpoints: TaskCheckpoints) -> None:
        self._environment = context.environment
        self._task = task
        self._state = state
        self._checkpoints = checkpoints
        retention = int(context.topics.configs.get(context.settings.dead_letter or "", {}).get("retention.ms", 0))
        self._kept_for = _KEPT[1] if retention < 0 else min(max(retention, _KEPT[0]), _KEPT[1])

    async def run(self) -> None:
        await self._environment.rest(_FIRST_LOOK)
        while True:
            for clock in (LETTER, CHECKPOINT) if self._checkpoints.has_others else ():
                await self._sweep(clock, self._environment.wall() - self._kept_for)
            await self._environment.rest(_LOOK_EVERY)

    @property
    def _may_come_back(self) -> bool:
        """Whether something is unfinished that has no job now. Any row could be its own."""
        task = self._task
        return bool(task.parked) or task.timers_due or task.recovering

    async def _sweep(self, clock: int, before: int) -> None:
        state = self._state
        cursor = (0, b"")
        while clock == LETTER or not self._may_come_back:
            page = await state.offload(state.disk.dues, clock, cursor, RECORDS_A_READ)
            if not (keys := [key for due, key in page if due < before]):
                return
            cursor = (page[-1][0], page[-1][1] + b"\0")
            found = await state.read_all_cold(self._checkpoints.store, keys)
            if clock == CHECKPOINT and self._may_come_back:
                return
            unfinished = {key_of(job) for job in self._task.jobs() if job.record or job.undo}
            for key, rows in found.items():
                in_use = key in unfinished or key in self._checkpoints.by_key
                if not in_use and all(due < before for _, _, due in rows.values()):
                    self._checkpoints.delete(key, list(rows))
