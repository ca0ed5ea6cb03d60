"""A task: one stage on one partition number, for as long as this worker's claim to it holds.

`admit` and `finish` are the two ends of a job's life. Both are synchronous, so a cut, which is too, sees each
record either with all of its effects in the open commit or with none. A task that loses its claim is closed and
never opened again, so a late result has nowhere to go.
"""

from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from asyncstreams._api.durations import MAX_TIME
from asyncstreams._broker.protocol import Consumer, Fetched, Partition
from asyncstreams._codecs import Pending
from asyncstreams._formats import names
from asyncstreams._formats.progress import Progress
from asyncstreams._runtime import express
from asyncstreams._runtime.background import Background
from asyncstreams._runtime.commons import Commons
from asyncstreams._runtime.copartition import CopartitionCheck
from asyncstreams._runtime.dispatcher import Dispatcher
from asyncstreams._runtime.failures import give_up
from asyncstreams._runtime.firing import timer_before
from asyncstreams._runtime.outbox import CommitTimer, Outbox
from asyncstreams._runtime.parking import Parking
from asyncstreams._runtime.reader import Reader
from asyncstreams._runtime.timeline import Timeline
from asyncstreams._scheduling.job import SUSPENDED, Job, Operator, advance, size_of
from asyncstreams._scheduling.lanes import Lanes
from asyncstreams._state.cache import State
from asyncstreams._state.keyed import KeyState
from asyncstreams._topics.layout import Feed

_MAX_TIMERS_INLINE = 64


class Start(NamedTuple):
    """Where a task takes up one of its partitions."""

    partition: Partition
    feed: Feed
    progress: Progress
    end: int


class Task:
    __slots__ = (
        "__weakref__", "_aside", "_finishing", "_shelves", "_slots", "_tick", "_timers", "_tracer", "background",
        "blocker", "buffer", "cadence", "closed", "commons", "consumer", "dirty", "dispatcher", "draining",
        "finished", "group", "held", "held_size", "holds", "id", "lanes", "number", "origin", "outbox",
        "parking", "placement", "program", "ran_out", "readers", "ready", "remade",
        "stage", "starting", "state", "ticks", "timeline",
    )  # fmt: skip

    def __init__(
        self,
        commons: Commons,
        consumer: Consumer,
        starts: list[Start],
        state: State | None,
        committer: tuple[Outbox, CommitTimer],
        abort: Callable[[BaseException], None],
    ) -> None:
        self.commons = commons
        self.consumer = consumer
        self.id = starts[0].partition
        self.group, self.number, self.origin = commons.settings.group, self.id.number, names.origin(*self.id)
        self.remade = dict(commons.source_ids.remade)
        self.stage = starts[0].feed.stage
        self.program = program = commons.programs[self.stage]
        self.state = state
        self._shelves = state.shelves if state else {}
        self.outbox, self.cadence = committer
        self.background = Background(abort)
        self.readers: list[Reader] = [
            Reader(self, partition, feed, program.source(feed.node, feed.input, feed.topic), progress, end)
            for partition, feed, progress, end in starts
        ]
        self.lanes = Lanes()
        self.ready: deque[Job] = deque()
        self.ticks: dict[int, Job] = {}  # Timers that are firing, and the empty jobs that bring them.
        self.held = self.held_size = 0  # Unfinished jobs.
        self.finished = 0
        self.blocker: Job | None = None  # A job that nothing may overtake.
        self.ran_out = MAX_TIME
        self.dirty = self.closed = self.draining = False
        self.holds: set[str] = set()  # Why jobs may neither start nor finish for now.
        self.starting = self._finishing = True
        self._aside: list[Job] = []
        self._tick = 0
        self._slots, self.buffer, self._tracer = commons.slots, commons.buffer, commons.tracer
        if self._tracer:
            self._tracer.watch(program)
        self.dispatcher = Dispatcher(self)
        self.parking = Parking(self, state) if state and self.stage.parks else None
        self.placement = CopartitionCheck(self) if any(node.kind == "join" for node in self.stage.nodes) else None
        self.timeline = Timeline(self) if self.stage.timed else None
        self._timers = self.timeline if program.has_timers else None
        if state:
            state.in_use = lambda: {job.key for job in self.jobs()}
        express.add_shortcuts(self)
        self._slots.refills[id(self.ready)] = self._ran_dry
        leftovers = commons.leftovers.get(self.id, {})
        for job in leftovers:
            job.behind, leftovers[job] = None, self._after_leftover
            self.lanes.join(job)

    @property
    def parked(self) -> int:
        return self.parking.count if self.parking else 0

    def precedes(self, table: str) -> bool:
        return self.timeline is not None and self.timeline.precedes(table)

    def jobs(self) -> list[Job]:
        books = [reader.tracker.unfinished for reader in self.readers]
        books += [self.ticks, self.parking.loaded] if self.parking else [self.ticks]
        return [job for book in books for job in book.values()]

    def receive(self, reader: Reader, fetched: Fetched) -> None:
        reader.receive(fetched, self.consumer)
        if self.timeline and fetched.records:
            self.timeline.heard_from(reader)
        self.dispatcher.schedule()

    def admit(self, job: Job, eager: bool, book: dict[int, Job], entry: int) -> bool:
        """Runs the job as far as it goes without waiting. If it is then unfinished, lists it in `book` and says so."""
        if self.parking and self.parking.take(job, book):
            return False
        if self._tracer:
            self._tracer.begin(job)
        if job.lane in self.lanes.tails:
            return self._enlist(job, job, SUSPENDED, book, entry)
        if job.state is not None and (job.state.due <= job.time or job.wall):
            head, wait = self._run_timers(job, job.state)
            return wait is not None and self._enlist(job, head, wait, book, entry)
        if not eager:
            return self._enlist(job, job, job.operator, book, entry)
        if (wait := advance(job)) is None:
            self._apply(job)
            return False
        return self.take_up(job, wait, book, entry)

    def take_up(self, job: Job, wait: Operator | None, book: dict[int, Job], entry: int) -> bool:
        """The rest of `admit`, for a job that has run in the dispatcher as far as `wait`."""
        if wait is None:
            self._apply(job)
            return False
        return self._enlist(job, job, wait, book, entry)

    def occupy(self, records: int, size: int) -> None:
        self.held += records
        self.held_size += size
        self.buffer.records += records
        self.buffer.size += size

    def weigh(self, size: int) -> None:
        """Accounts for outputs that have been put into the outbox."""
        outbox = self.outbox
        outbox.size += size
        if outbox.size > outbox.mark:
            outbox.alert()

    def finish(self, job: Job) -> None:
        if not self._finishing or job.dropped:
            self._finish_later(job)
            return
        self._apply(job)
        self.release(job)
        if self.parking:
            self.parking.finished(job)
        if (following := self.lanes.leave(job)) is not None:
            self.start(following)
        if self.dispatcher.full:
            self.dispatcher.schedule()
        if not self.dirty:
            self.touch()

    def release(self, job: Job) -> None:
        """Takes the job out of the buffer."""
        if job.book is not None:
            del job.book[job.entry]
        if job is self.blocker:
            self.blocker = None
        if (size := job.size) >= 0:
            buffer = self.buffer
            self.held -= 1
            self.held_size -= size
            buffer.records -= 1
            buffer.size -= size

    def start(self, job: Job) -> None:
        """Makes the first job of a lane ready, or before it the key's first timer that is due."""
        if job.state is not None and (job.state.due <= job.time or job.wall):
            job = self._listed(timer_before(job, job.state, self.id, self._shelves))
        self._slots.offer(self.ready, job)

    def next_tick(self) -> int:
        self._tick += 1
        return self._tick

    def touch(self) -> None:
        if not self.dirty:
            self.dirty = True
            self.cadence.changed()

    def cut(self) -> dict[Partition, Progress]:
        """The progress that the effects in the outbox and the open commit amount to."""
        self.dirty = False
        cuts = {reader.partition: reader.tracker.cut(reader.next_offset) for reader in self.readers}
        cuts[self.id].parked = self.parked
        if self.timeline:
            self.timeline.announce()
            for reader in self.readers:
                self.timeline.save(reader, cuts[reader.partition])
        return cuts

    def hold(self, reason: str, on: bool) -> None:
        """Stops jobs from starting or finishing, or lets them again. Calls in progress go on."""
        (self.holds.add if on else self.holds.discard)(reason)
        self._finishing = not (self.holds or self.closed)
        self.starting = self._finishing and not self.draining
        if self._finishing:
            aside, self._aside = self._aside, []
            for job in aside:
                self._slots.offer(self.ready, job)
            self.dispatcher.schedule()

    def drain(self) -> None:
        """Lets running calls finish, and starts no more."""
        self.draining, self.starting = True, False

    def set_aside(self, job: Job) -> bool:
        """Keeps a ready job that may not start. Returns False for one that may go on after all."""
        if self._finishing and (job.underway or job.operator is None):
            return False
        if not self.closed:
            self._aside.append(job)
        return True

    def wait_for(self, job: Job, pending: Pending) -> None:
        async def wait() -> None:
            await pending.wait()
            self._slots.resume(job)

        if not self.closed:
            self.background.start(wait())

    def give_up(self, job: Job, operator: Operator, error: BaseException, attempts: int) -> Operator | None:
        if self._tracer:
            self._tracer.fail(job, operator, error)
        return give_up(self.commons, job, operator, error, attempts)

    def abandon_calls(self) -> None:
        """Cancels the calls in progress. Their keys stay taken until they have ended."""
        self.hold("abandoned", True)
        for _, job in self._slots.running():
            if job.task is self:
                job.dropped = True
                self.commons.leftovers.setdefault(self.id, {})[job] = None
        self._slots.interrupt_dead()

    def close(self) -> None:
        self.closed = True
        self._slots.refills.pop(id(self.ready), None)
        leftovers = self.commons.leftovers.get(self.id, {})
        leftovers.update(dict.fromkeys(leftovers))
        self.abandon_calls()
        self.background.cancel()
        self.commons.purge_gates()
        self.buffer.records -= self.held
        self.buffer.size -= self.held_size
        for job in self.jobs():
            job.behind = None  # A long chain would be freed recursively.
            self._slots.forget(job)  # Its retry may be hours away, and would keep this task's state in memory.
            if job.call is not None:
                getattr(job.call, "close", tuple)()
        if self.timeline:
            self.timeline.close()

    def _enlist(self, job: Job, head: Job, wait: Operator | None, book: dict[int, Job], entry: int) -> bool:
        job.book, job.entry, job.since = book, entry, self._slots.loop.time()
        job.size = size_of(job.record) if job.record else 0
        book[entry] = job
        self.occupy(1, job.size)
        self.lanes.join(job)
        if self.stage.feeds and job.record is not None and self.program.keeps_order:
            self.blocker = job
        if wait is not SUSPENDED:
            self._slots.offer(self.ready, head)
        return True

    def _apply(self, job: Job) -> None:
        """Moves a finished job's effects into the open commit."""
        self.finished += 1
        if self._tracer:
            self._tracer.end(job)
        if outputs := job.outputs:
            outbox = self.outbox
            queues = outbox.queues
            for partition, record in outputs:
                queues[partition].append(record)
            outbox.size = size = outbox.size + job.weight
            if size > outbox.mark:
                outbox.alert()
        if (found := job.state) is not None and (state := self.state) and (key := job.key) is not None:
            if job.undo:
                state.commit(key, found, job.undo)
                if state.unsaved > state.budget >> 1:
                    self.relieve(state)
            if timers := self._timers:
                state.note_dues(key, found)
                if found.due <= timers.clock.time or found.wall_due != MAX_TIME:
                    self.dispatcher.schedule()

    def relieve(self, state: State) -> None:
        """Commits early when unsaved state fills the cache, and waits if that is not enough."""
        self.cadence.hurry()
        if state.unsaved > state.budget:
            self.hold("state", True)

    def _ran_dry(self) -> None:
        if self.dispatcher.full:
            self.dispatcher.schedule()

    def _finish_later(self, job: Job) -> None:
        if not job.dead:
            self._aside.append(job)
            return
        leftovers = self.commons.leftovers.get(self.id, {})
        if tell_successor := leftovers.pop(job, None):
            tell_successor(job)

    def _after_leftover(self, job: Job) -> None:
        if (following := self.lanes.leave(job)) is not None:
            self.start(following)
            self._slots.wake()
        if self.parking:
            self.parking.wake()

    def _run_timers(self, job: Job, state: KeyState) -> tuple[Job, Operator | None]:
        """Runs the key's due timers and then the job, until one of them must wait. Returns that one, and on what."""
        scope = self.commons.turns.scope
        for _ in range(_MAX_TIMERS_INLINE):
            scope.job = head = timer_before(job, state, self.id, self._shelves)
            if (wait := advance(head)) is not None:
                return self._listed(head), wait
            self._apply(head)
            if head is job:
                return job, None
        return self._listed(timer_before(job, state, self.id, self._shelves)), self.readers[0].source

    def _listed(self, head: Job) -> Job:
        """Lists a timer's job that outlasts the dispatcher's turn. It takes no room of its own in the buffer."""
        if head.size < 0 and head.book is None:
            head.book, head.entry, head.since = self.ticks, self.next_tick(), self._slots.loop.time()
            self.ticks[head.entry] = head
        return head
