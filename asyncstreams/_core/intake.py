"""Turns a task's fetched records and due timers into jobs, in order, each with its state in hand and its time set."""

from typing import Final

from asyncstreams._api.durations import MAX_TIME, MIN_TIME
from asyncstreams._codecs import Pending
from asyncstreams._core.event_time import EventTime
from asyncstreams._core.inputs import InputQueue
from asyncstreams._core.job import Item, Job, Owner
from asyncstreams._core.ports import Overflow, TaskIO
from asyncstreams._core.scheduler import Scheduler
from asyncstreams._core.timers import Timers
from asyncstreams._formats.rows import EVENT, WALL
from asyncstreams._state.cache import StateCache

_KEYS_A_LOAD: Final = 4000


class Intake:
    def __init__(
        self,
        queues: list[InputQueue],
        cache: StateCache | None,
        event_time: EventTime | None,
        timers: Timers | None,
        scheduler: Scheduler,
        io: TaskIO,
    ) -> None:
        self.queues = queues
        self.waiting = False  # For the disk, the broker or a codec.
        self.exhausted = False  # Nothing more can be admitted until something changes.
        self.overflow: Overflow | None = None
        self._cache = cache
        self._event_time = event_time
        self._timers = timers
        self._scheduler = scheduler
        self._io = io
        self._checks_keys = True

    def next_job(self, task: Owner) -> Job | None:
        """Takes one step, which gives no job if it only passes a watermark or asks for something to be loaded."""
        self.exhausted = False
        event_time = self._event_time
        if event_time is None:
            queue = self._first_with_records(task)
        else:
            if event_time.recovering:
                event_time.recovering = any(each.recovering for each in self.queues)
            if self._timers is not None and not event_time.recovering and self._timers.any_due(event_time.clock.time):
                return self._tick(task, self._timers, event_time.clock.time)
            queue = self._earliest(task, event_time)
        if queue is None:
            self.exhausted = True
            return None
        job = queue.head
        if job is None:
            if event_time is not None:
                event_time.hear(queue)
        elif not self._give_state(job, queue):
            self.exhausted = True
            return None
        elif event_time is not None:
            self._stamp(event_time, queue, job)
        queue.pop()
        return job

    def _first_with_records(self, task: Owner) -> InputQueue | None:
        for queue in reversed(self.queues):  # Replayed letters go first, or a backlog would starve them.
            if queue.inbox:
                queue.open_next(task)
                return queue
        return None

    def _earliest(self, task: Owner, event_time: EventTime) -> InputQueue | None:
        for queue in self.queues:
            if queue.inbox and not queue.is_open:
                queue.open_next(task)
                if not queue.is_ordinary:
                    event_time.opened(queue)
                elif queue.head is not None and not self._read_timestamp(queue, queue.head):
                    return None
        chosen = event_time.choose()
        if chosen is None and event_time.must_check_upstream and not event_time.recovering:
            event_time.must_check_upstream = False
            self.waiting = True
            self._io.check_upstream()
        return chosen

    def _read_timestamp(self, queue: InputQueue, job: Job) -> bool:
        """Decodes a record ahead of its turn. False means that a codec must wait."""
        self._scheduler.in_hand = job
        try:
            job.operator = queue.source.apply(job, job.item)
        except Pending as pending:
            queue.head = None
            self.waiting = True
            self._io.load_codec(pending)
            return False
        except BaseException:  # It is decoded again in its lane, where the error policy applies.
            queue.head_time = MIN_TIME
        else:
            queue.head_time = job.item.timestamp
            queue.source.done += 1
        return True

    def _stamp(self, event_time: EventTime, queue: InputQueue, job: Job) -> None:
        is_new = event_time.stamp(queue, job)
        timers_due = self._timers is not None and self._timers.event.earliest <= job.time
        job.leads = is_new and job.time == job.stamp and not timers_due
        if self._checks_keys and job.key is not None:
            self._checks_keys = self._io.check_key(queue, job.key)

    def _give_state(self, job: Job, queue: InputQueue) -> bool:
        if self._cache is None or job.key is None:
            return True
        job.state = self._cache.find(job.key)
        if job.state is None:
            upcoming = queue.inbox[: -_KEYS_A_LOAD - 1 : -1]
            self._load([job.key] + [key for record in upcoming if (key := record.key) is not None])
            return False
        return self.overflow is None or not self.overflow.count or self.overflow.can_take(job)

    def _tick(self, task: Owner, timers: Timers, now: int) -> Job | None:
        """An empty job for the lane of the next key that has something due, so that it fires in its turn."""
        on_event_clock = timers.event.earliest <= now
        index = timers.event if on_event_clock else timers.wall
        time = now if on_event_clock else timers.wall_time
        entry = index.peek(time)
        if entry is None:
            if index.needs_page(time):
                self.waiting = True
                self._io.load_timers(EVENT if on_event_clock else WALL)
            return None
        due, key = entry
        state = timers.cache.find(key)
        if state is None:
            self._load([key, *index.soonest(time, _KEYS_A_LOAD)])
            return None
        index.pop()
        state.noted_due = MAX_TIME
        queue = self.queues[0]
        item = Item(None, key, queue.key_codec, now, ())
        job = Job(task, task.id, None, None, item, queue.lane_of(key), timers.firing, timers.next_entry())
        job.state = state
        job.time = now
        job.stamp = due - 1 if on_event_clock else now
        job.wall = 0 if on_event_clock else time
        return job

    def _load(self, keys: list[bytes]) -> None:
        self.waiting = True
        self._io.load_keys(keys)
