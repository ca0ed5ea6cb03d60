"""Carries out skips. A skip names a key, and must take one record of it however often tasks crash or move.

So the record is chosen in the topic before anything happens to it. A worker that has a candidate writes an answer that
names it, the first such answer decides, and a worker acts only on what it has read back. From then on, whoever meets
that record gives it up. The skip is lifted once a commit has the record finished, or every partition has answered
that it has none. Until it is decided, the brakes keep the key's records from moving on.
"""

import asyncio
from collections.abc import Callable
from functools import partial

import anyio

from asyncstreams._broker.protocol import Partition, Refused, Unavailable
from asyncstreams._core.job import Job, Operator, Wait
from asyncstreams._core.task import Task
from asyncstreams._formats import controls
from asyncstreams._formats.controls import Answer, Place, Skip
from asyncstreams._state.sqlite import Corrupt
from asyncstreams._task.context import Capacity, WorkerContext
from asyncstreams._task.driver import TaskDriver
from asyncstreams._task.lifecycle import TaskLifecycle
from asyncstreams._task.transactional import TransactionalCommitter
from asyncstreams._topics.controls import Board, ControlsTopic
from asyncstreams._worker.controls.finding import Found, has_admitted, may_hide, place_of, unfinished_records
from asyncstreams._worker.membership import Membership

_LOOK_EVERY = 0.25
_HEAD_START = 2.0  # Seconds for which a record that has only just come lets other workers name an older one.
_ORPHANS_KEPT = 7 * 86_400_000  # For a skip in topics that this topology does not read.


class Skips:
    """`changed` is called when `wants` may give other answers for a reason that the board does not show."""

    def __init__(
        self,
        context: WorkerContext,
        capacity: Capacity,
        membership: Membership,
        topic: ControlsTopic,
        changed: Callable[[], None],
    ) -> None:
        self._context = context
        self._capacity = capacity
        self._membership = membership
        self._topic = topic
        self._changed = changed
        self._now = asyncio.get_running_loop().time
        self._board = Board()
        self._by_key: dict[bytes | None, list[tuple[Skip, Place | None, set[Partition]]]] = {}
        self._seen_at: dict[str, float] = {}
        self._gone_at: dict[str, tuple[Task, int]] = {}  # The task's count of commits when the record had finished.
        self._unanswerable: set[str] = set()
        self._written_to = 0
        self._signal = asyncio.Event()

    @property
    def is_active(self) -> bool:
        return bool(self._by_key)

    def follow(self, board: Board) -> None:
        if board is not self._board:
            self._written_to = 0
        self._board = board
        skips = board.all(Skip)
        self._seen_at = {skip.id: self._seen_at.get(skip.id, self._now()) for skip in skips}
        self._gone_at = {id: gone for id, gone in self._gone_at.items() if id in self._seen_at}
        self._unanswerable &= self._seen_at.keys()
        self._by_key = {}
        for skip in skips:
            place = board.taken_by(skip)
            for key in skip.keys if place or skip.id not in self._unanswerable else ():
                self._by_key.setdefault(key, []).append((skip, place, board.unanswered(skip)))
        self.look()

    def look(self) -> None:
        self._signal.set()

    def wants(self, job: Job) -> bool:
        """Whether a skip has taken the job's record, or still may."""
        if job.key not in self._by_key or (place := place_of(job)) is None or self._must_go_on(job):
            return False
        return any(
            place == taken if taken else _is_within(place, skip, unanswered)
            for skip, taken, unanswered in self._by_key[job.key]
        )

    async def run(self) -> None:
        while True:
            pause = max(_LOOK_EVERY, self._context.environment.pace)
            with anyio.move_on_after(pause if self._seen_at or self._board.all(Answer) else None):
                await self._signal.wait()
            self._signal.clear()
            try:
                await self._attend()
            except (Unavailable, Corrupt):  # The next look tries again. A task finds out about its own file.
                continue
            except Refused as refusal:
                self._context.warnings.rarely(Skips, "This worker cannot carry out skips. %s", refusal)
                self._unanswerable |= self._seen_at.keys()
                self._changed()
                await self._context.environment.rest(10)

    async def _attend(self) -> None:
        board = self._board
        for skip in board.all(Skip):
            if place := board.taken_by(skip):
                await self._carry_out(skip, place)
        for skip in board.all(Skip):
            if board.position >= self._written_to and not board.taken_by(skip):
                await self._answer(skip)
        orphans = [controls.key_of(answer) for answer in board.all(Answer) if answer.skip not in self._seen_at]
        if orphans and board.position >= self._written_to:
            self._written_to = await self._topic.write(lift=orphans)

    def _must_go_on(self, job: Job) -> bool:
        """A join's own record counts only in its order, so it can be given up only once the join has stored it."""
        feed = self._context.topics.layout.feeds.get(job.partition.topic)
        return feed is not None and feed.input.is_exchange and not job.unskippable

    # Choosing the record.

    async def _answer(self, skip: Skip) -> None:
        unanswered = self._board.unanswered(skip)
        if not unanswered or self._is_orphan(skip, unanswered):
            await self._lift(skip)
            return
        candidates: list[Found] = []
        none_in: list[Partition] = []
        for driver in self._membership.drivers():
            asked = [queue for queue in driver.task.queues if queue.partition in unanswered]
            has_read = all(has_admitted(queue, skip.end_of(queue.partition)) for queue in asked)
            found = await self._oldest(driver, skip, unanswered) if asked else None
            if driver.task.closed:
                continue
            if found:
                candidates.append(found)
            elif has_read:
                none_in += [queue.partition for queue in asked]
        if candidates:
            oldest = max(candidates, key=self._age)
            if self._now() >= self._seen_at.get(skip.id, 0) + self._head_start(skip, oldest):
                await self._write(skip, oldest.place, [])
        elif none_in:
            await self._write(skip, None, none_in)

    def _age(self, oldest: Found) -> float:
        """A record that was parked or has failed is older than this worker's memory of it."""
        job = oldest.job
        return float("inf") if job is None or job.recalled or not job.buffered else self._now() - job.since

    def _head_start(self, skip: Skip, oldest: Found) -> float:
        """A key may be stuck in one topic and flow in another, on another worker. The longer wait answers first."""
        if len(skip.ends) == 1 or len(self._membership.drivers()) >= self._capacity.app_tasks:
            return 0
        return _HEAD_START / (1 + self._age(oldest))

    async def _write(self, skip: Skip, place: Place | None, none_in: list[Partition]) -> None:
        environment = self._context.environment
        id = f"{environment.random.getrandbits(64):016x}-{self._board.position}"
        self._written_to = await self._topic.write([Answer(environment.wall(), skip.id, id, place, tuple(none_in))])

    async def _oldest(self, driver: TaskDriver, skip: Skip, among: set[Partition]) -> Found | None:
        """The first of the key's unfinished records that came before the skip. One that a skip has is passed over."""
        taken = {self._board.taken_by(other) for other in self._board.all(Skip)}
        found = [each for each in await unfinished_records(driver, skip.keys, len(taken)) if not each.is_ending]
        found = [each for each in found if each.job is None or not self._must_go_on(each.job)]
        return next((each for each in found if _is_within(each.place, skip, among) and each.place not in taken), None)

    # Giving it up.

    async def _carry_out(self, skip: Skip, place: Place) -> None:
        lifecycles = self._membership.lifecycles.values()
        lifecycle = next((each for each in lifecycles if place.partition in each.feeds), None)
        if lifecycle is None or (driver := lifecycle.driver) is None:
            if self._is_orphan(skip, {place.partition}):
                await self._lift(skip)
            return
        queue = next(queue for queue in driver.task.queues if queue.partition == place.partition)
        was_admitted = has_admitted(queue, place.offset + 1)
        unfinished = await unfinished_records(driver, skip.keys, len(self._seen_at))
        found = next((each for each in unfinished if each.place == place), None)
        if driver.task.closed:
            return
        if found and found.job:
            if found.job.operator and not found.is_ending and not self._must_go_on(found.job):
                self._cancel(driver, found.job, found.job.operator, skip.reason)
        elif found and driver.parking and found is unfinished[0]:
            for key in skip.keys:
                await driver.parking.wake(key)
        elif not found and was_admitted and not may_hide(unfinished, place):
            await self._lift_if_committed(skip, place, lifecycle, driver.task)

    def _cancel(self, driver: TaskDriver, job: Job, operator: Operator, reason: str) -> None:
        carrier = operator.carrier(job)
        attempts = max(job.attempt, carrier.attempt) - (carrier.waits_for not in (Wait.CALL, Wait.TOKENS))
        driver.cancel(job, partial(self._membership.member.failures.skip, operator, attempts, reason))

    async def _lift_if_committed(self, skip: Skip, place: Place, lifecycle: TaskLifecycle, task: Task) -> None:
        """The committed offset says nothing of a parked record, and may be held back by another key."""
        committer = lifecycle.committer
        if isinstance(committer, TransactionalCommitter):
            if self._gone_at.get(skip.id, (None, 0))[0] is not task:
                self._gone_at[skip.id] = (task, committer.commits)
            is_idle = not task.dirty and committer.timer.began is None
            is_committed = is_idle or committer.commits >= self._gone_at[skip.id][1] + 2
        else:
            commit = committer.stored.get(place.partition)
            is_committed = commit is not None and commit.offset > place.offset
        if is_committed:
            await self._lift(skip)

    def _is_orphan(self, skip: Skip, partitions: set[Partition]) -> bool:
        feeds = self._context.topics.layout.feeds
        is_old = self._context.environment.wall() > skip.at + _ORPHANS_KEPT
        return is_old and not any(partition.topic in feeds for partition in partitions)

    async def _lift(self, skip: Skip) -> None:
        """The skip goes before its answers, so that no reader finds it undecided."""
        if self._board.position >= self._written_to:
            keys = [controls.key_of(skip), *map(controls.key_of, self._board.answers(skip))]
            self._written_to = await self._topic.write(lift=keys)


def _is_within(place: Place, skip: Skip, among: set[Partition]) -> bool:
    return place.partition in among and place.offset < skip.end_of(place.partition)
