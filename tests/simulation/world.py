"""Runs one scenario: a storm of faults, then calm until the workers have drained, then the verdict."""

import asyncio
import logging
import os
import tempfile
import zlib
from collections import Counter
from contextlib import ExitStack, closing
from pathlib import Path
from random import Random
from unittest.mock import patch

import msgspec

from asyncstreams._broker.memory import MemoryCluster
from asyncstreams._broker.protocol import Committed, Partition, Unavailable
from asyncstreams._core import buffer, inputs
from asyncstreams._state import pages, timer_index
from asyncstreams._task import headroom, long_waits, restore, transactional, unparking
from asyncstreams._testing.virtual_time import START
from tests.simulation import verdict
from tests.simulation.controls import Operator
from tests.simulation.ledger import Ledger
from tests.simulation.loop import VirtualLoop
from tests.simulation.machine import Machine
from tests.simulation.model import DUSK, Event
from tests.simulation.scenario import CLUSTER_FAULTS, GROUP, SOURCE, WORKER_FAULTS, Scenario
from tests.simulation.service import Service
from tests.simulation.steps import GlobalJoin
from tests.simulation.watch import Watch
from tests.support.checkers import Broken

log = logging.getLogger("simulation")

_STORM = 15  # Virtual seconds, at most.
_PATIENCE = 90  # Virtual seconds of calm with no record written or committed, after which the workers are stuck.
_TOMBSTONES_KEPT = 2


class Failed(AssertionError):
    pass


def simulate(seed, kind=None):
    """Returns the world after its run, or raises `Failed` with the command that replays it."""
    kind = kind or World
    try:
        with ExitStack() as stack:
            root = stack.enter_context(
                tempfile.TemporaryDirectory(dir="/dev/shm" if os.access("/dev/shm", os.W_OK) else None)
            )
            loop = stack.enter_context(closing(VirtualLoop()))
            world = kind(seed, loop, Path(root))
            for owner, name, value in _shrunken_limits(world.scenario.page):
                stack.enter_context(patch.object(owner, name, value))
            stack.enter_context(patch.object(long_waits, "LONG_WAIT", world.scenario.long_wait))
            loop.run_until_complete(world.run())
        world.judge()
    except Exception as error:
        raise Failed(f"{type(error).__name__}: {error}\nReplay: {replay_command(seed, kind)}") from error
    return world


def replay_command(seed, kind):
    return f"python -m tests.simulation{kind.flag} --seed {seed}"


def _shrunken_limits(page):
    """Sizes that only millions of records would reach."""
    sizes = [
        (timer_index, "PAGE"),
        (pages, "PAGE"),
        (headroom, "_STRIDE"),
        (headroom, "_MOST_UNREAD"),
        (unparking, "_PAGE"),
        (restore, "_ROWS_A_WRITE"),
        (inputs, "_WORTH_A_SEEK"),
    ]
    return [
        (transactional, "_SEND_AT", 100 * page),
        (buffer, "_LEAST_STATE", 500 * page),
        *((owner, name, page) for owner, name in sizes),
    ]


class World:
    subject = "streams"
    flag = ""  # What picks this kind of world in the command.
    scenario_of = Scenario
    operator_of = Operator

    def __init__(self, seed, loop, root):
        self.scenario = scenario = self.scenario_of(seed)
        self.random = Random(f"world {seed}")
        self.loop = loop
        self.service = Service(self.random, scenario.call_latency, scenario.flakiness)
        self.plan, self.settings = scenario.topology(self.service)._compile({}, {})
        self.cluster = MemoryCluster(max(100, scenario.metadata_limit), tombstones_kept=_TOMBSTONES_KEPT)
        self.cluster.marker_delay = scenario.marker_delay
        self.ledger = Ledger(self.cluster, loop.time)
        self.stormy, self.closing = True, False
        self.watch = Watch(self)
        self.operator = self.operator_of(self, seed)
        self.events = []
        self.counts = Counter()
        self.workers = []  # All that have been started.
        self.buffered = [0]
        self.final_states = {}
        self._machines = [Machine(self, f"w{number}", root / f"w{number}") for number in range(scenario.workers)]
        self._faults = [fault for fault in WORKER_FAULTS + CLUSTER_FAULTS if fault in scenario.faults]
        self._faults_left = self.random.choice((1, 2, 3, 8))
        self._risk = self.random.choice((0.02, 0.05))
        self._errors = self.service.faults

    @property
    def digest(self):
        """Of all that happened, and when."""
        return zlib.crc32(repr((self.events, self.service.calls, self.ledger.records, self.ledger.commits)).encode())

    def wall(self):
        return DUSK + round(1000 * (self.loop.time() - START))

    def trace(self, *facts):
        self.events.append((self.loop.time(), facts))
        log.log(logging.DEBUG if len(facts) > 3 and not facts[3] else logging.INFO, "%s", facts)

    def count(self, what):
        self.counts[what] += 1
        return what

    def tempt(self, process):
        """May strike the process, some time or a few turns of the loop from now."""
        self.buffered.append(process.worker.capacity.buffer.used.records)
        if self.stormy and self._faults and self._faults_left and self.random.random() < self._risk:
            self._faults_left -= 1
            delay = self.random.choice((0, 0, 2 * self.scenario.network_latency, 0.5)) * self.random.random()
            self.loop.call_later(delay, self._strike, process, self.random.randrange(6))

    def ended(self, process):
        """A worker may exit over a broker that it cannot reach or keep hold of, and over nothing else."""
        task = process.launch.task
        error = None if task.cancelled() else task.exception()
        self.trace(process.name, "exited", type(error).__name__)
        self.watch.exited(process, error)
        unreachable = isinstance(error, Unavailable) and not process.worker.started.is_set()
        if error and not unreachable and "never committed" not in str(error):
            self._errors.append(error)

    async def run(self):
        self.loop.set_exception_handler(self._on_loop_error)
        self.create_sources()
        feeding = asyncio.gather(self._feed(), self.operator.work())
        machines = [asyncio.create_task(machine.run()) for machine in self._machines]
        try:
            await self._until_drained(feeding)
            feeding.result()
            verdict.check_at_rest(self.processes())
            verdict.check_standbys(self)
            self.final_states = await self.read_states()
        finally:
            await self._close([feeding, *machines])
        self._raise_errors()

    async def read_states(self):
        return await verdict.read_states(self)

    def judge(self):
        verdict.judge(self)

    def processes(self):
        return [machine.process for machine in self._machines if machine.process]

    def is_committed(self, partition):
        """Whether nothing is left to do in it."""
        commit, summary = self.cluster.committed(GROUP, partition), self.ledger.summaries.get(partition)
        records = self.ledger.records.get(partition)
        if records and not (commit and commit.offset > records[-1][0].offset):
            return False
        return not (summary and (summary.parked or summary.timers_due))

    def _on_loop_error(self, _, context):
        self._errors.append(context.get("exception") or Broken(context["message"]))

    def _raise_errors(self):
        for error in self._errors:
            raise error

    def create_sources(self):
        self.create_source(SOURCE)
        if self.scenario.beside:
            self.create_source(self.scenario.beside.name)
        for step in (step for stage in self.scenario.stages for step in stage if isinstance(step, GlobalJoin)):
            self.cluster.create_topic(step.name, 2)
            for key, value in step.ROWS.items():
                self._append(Partition(step.name, value % 2), key, Event(key, value), 0)

    def create_source(self, topic):
        """The group has read it before, so `offset_reset` must never come into play."""
        self.cluster.create_topic(topic, self.scenario.partitions)
        for number in range(self.scenario.partitions):
            self.cluster.set_committed(GROUP, Partition(topic, number), Committed(0, ""))

    def _append(self, partition, key, event, timestamp):
        hole = self.random.choice((0, 0, 0, 0, 1, 5))  # As compaction and transactions leave.
        offset = self.cluster.end_offset(partition) + hole
        value = None if event is None else msgspec.json.encode(event)
        self.cluster.append(partition, key.encode(), value, timestamp, offset=offset)

    async def _feed(self):
        for at, topic, number, key, event, timestamp in self.scenario.arrivals:
            if (delay := START + at - self.loop.time()) > 1e-6:
                await asyncio.sleep(delay)
            self._append(Partition(topic, number), key, event, timestamp)

    def _strike(self, process, turns):
        if turns:
            self.loop.call_soon(self._strike, process, turns - 1)
        elif self.stormy:
            fault = self.count(self.random.choice(self._faults))
            self.trace(process.name, fault)
            if fault == "rebalance":
                self.cluster.rebalance(GROUP)
            elif fault == "compact":
                self._compact()
            else:
                if fault in ("stop", "crash"):
                    self.watch.dismiss(process)
                getattr(process, fault)()

    def _compact(self):
        """Tombstones go only when they are old enough, and not under a restore, which Kafka does not promise either."""
        lifecycles = [lifecycle for process in self.processes() for lifecycle in verdict.lifecycles(process)]
        restoring = any(lifecycle.restoring for lifecycle in lifecycles)
        restoring |= not all(process.worker.controls.is_following for process in self.processes())
        for follower in (follower for process in self.processes() for follower in verdict.followers(process)):
            restoring |= not (follower.tails and all(tail.caught_up for tail in follower.tails.values()))
        for partition, written in self.ledger.written_at.items():
            if self.cluster.topic_config(partition.topic)["cleanup.policy"] == "compact":
                self.cluster.compact(partition, tombstones=restoring or self.loop.time() <= written + _TOMBSTONES_KEPT)

    async def _until_drained(self, feeding):
        """Drained is everything committed and nothing written for a while, which lets wall timers fire."""
        before, since, in_place = None, self.loop.time(), False
        while True:
            await asyncio.sleep(1)
            self._raise_errors()
            self.watch.look()
            now, done = self.loop.time(), feeding.done() and self._all_committed()
            seen = (self.stormy, sum(map(len, self.ledger.records.values())), len(self.ledger.commits))
            if seen != before:
                before, since = seen, now
            # Twice in a row, since a worker that has just thawed does not know yet that it is out of the group.
            was_in_place, in_place = in_place, verdict.all_in_place(self.processes(), self.scenario.workers)
            if self.stormy:
                self.stormy = not done and now < START + _STORM
            elif done and now >= since + 2 and was_in_place and in_place:
                return
            elif now > since + _PATIENCE or now > START + 3000:
                verdict.report_stuck(self.processes())

    def _all_committed(self):
        topics = [topic for stage in self.plan.stages for topic in stage.topics]
        return all(self.is_committed(Partition(t, n)) for t in topics for n in range(self.scenario.partitions))

    async def _close(self, tasks):
        self.stormy, self.closing = False, True
        tasks[0].cancel()
        for process in self.processes():
            self.watch.dismiss(process)
            process.stop()
        await asyncio.wait(tasks, timeout=120)
        await asyncio.sleep(5)  # For late requests, and handlers that are cleaning up.
        if left := asyncio.all_tasks() - {asyncio.current_task()}:
            self._errors.append(Broken(f"tasks outlived their workers: {sorted(repr(t.get_coro()) for t in left)}"))
            for task in left:
                task.cancel()
            await asyncio.wait(left, timeout=60)
        for task in tasks[1:]:
            if not task.cancelled():
                task.result()
