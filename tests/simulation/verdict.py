"""Holds a run to the promises.

Source keys may interleave in any way in a repartition topic. So each stage is judged alone: the model is given the
stage's input in the order that it really had, once that has been found to be what the stage before should write.
"""

from collections import defaultdict
from contextlib import suppress

import msgspec

from asyncstreams import NotLocal
from asyncstreams._broker.protocol import Partition
from asyncstreams._formats import names, stamps
from tests.simulation.kept_steps import Distinct
from tests.simulation.model import DEAD, Event, Item, Serial, in_time_order
from tests.simulation.part_steps import Parts
from tests.simulation.scenario import GROUP, SOURCE
from tests.simulation.steps import Checksum, KeyBy, TableJoin
from tests.simulation.waits import DELAY, RAN
from tests.support.checkers import (
    Bounded,
    Broken,
    ExactlyOnce,
    History,
    Input,
    KeyOrder,
    Loud,
    NoLoss,
    NoRedo,
    Output,
    SerialResults,
    WholeRecords,
)
from tests.support.receipts import DurableOnce
from tests.support.waits import KeptSchedule, LastRuns, OneAtATime

_decode = msgspec.json.Decoder(Event).decode


def judge(world):
    scenario, items, topic = world.scenario, _sources(world), SOURCE
    world.operator.check()
    skipped = {id for _, id in world.operator.skipped}
    for steps in scenario.stages:
        serial = Serial(steps, items, [scenario.beside.name] if scenario.beside else [], skipped)
        stage = StageVerdict(world, steps, serial, topic)
        stage.check_calls()
        stage.check_parts()
        if scenario.supersede:
            stage = StageVerdict(world, steps, Serial(steps, _not_superseded(world, items)), topic)
        stage.check_sinks()
        stage.check_states()
        if stage.onward:
            topic = names.repartition(GROUP, stage.onward.name)
            sent = {item.id: item.stamp for item in serial.outputs[stage.onward.name]}
            items = [item._replace(stamp=sent[item.id]) for item, _ in _read(world, topic)]
    # A task may fill its share whatever the others hold, and a rebalance changes the shares.
    tasks = scenario.partitions * len(scenario.stages)
    History(samples={"buffered": world.buffered}).check(Bounded(buffered=3 * world.settings.buffer_records + tasks))
    History(endings=world.watch.endings).check(Loud())
    scenario.tenancy.check(world.service.calls)
    if attempts := world.service.attempts:
        History().check(KeptSchedule(attempts.tries, DELAY))
    if receipts := world.service.receipts:
        History(calls=world.service.calls).check(DurableOnce(receipts, scenario.has_zombies))


def _not_superseded(world, items):
    """The model then finds any effect that the others have had."""
    ran, dead = ([item.id for item, _ in _read(world, topic)] for topic in (RAN, DEAD))
    inputs = [Input(item.id, item.key, item.partition) for item in items]
    History(inputs, outputs=[*map(Output, ran)], dead_letters=dead).check(LastRuns())
    return [item for item in items if item.id in ran or item.id in dead]


def _read(world, topic, origin=None):
    """Each committed record with its time. Of dead letters, only those from `origin`."""
    for partition, record, at in world.ledger.topic(topic):
        if stamps.is_watermark(record) or (origin and origin.encode() not in dict(record.headers).values()):
            continue
        event = _decode(record.value) if record.value else Event("tombstone")
        yield Item(event.id, event.sum, record.key.decode(), record.timestamp, 0, partition, record.offset), at


def _sources(world):
    beside = world.scenario.beside
    topics, logs = [SOURCE, beside.name] if beside else [SOURCE], defaultdict(list)
    for topic in topics:
        for item, _ in _read(world, topic):
            logs[item.partition].append(item)
    timeless = [beside.name] if isinstance(beside, TableJoin) else []
    tasks = ([logs[Partition(topic, number)] for topic in topics] for number in range(world.scenario.partitions))
    return [item for task in tasks for item in in_time_order(*task, timeless=timeless) if item.id]


class StageVerdict:
    def __init__(self, world, steps, serial, topic):
        self.onward = steps[-1] if isinstance(steps[-1], KeyBy) else getattr(steps[-1], "onward", None)
        self._world = world
        self._steps = steps
        self._serial = serial
        self._topic = topic
        stage = next(stage for stage in world.plan.stages if topic in stage.topics)
        self._exact = stage.transactional
        self._commits = [] if stage.parks else world.ledger.commits  # Parking commits a record before it has run.

    def check_sinks(self):
        world, prefixes = self._world, tuple(step.name for step in self._steps)
        for sink in (sink for sink in world.plan.sinks if sink.partition("-")[0] in prefixes):
            self._check_sink(sink, list(_read(world, sink)))
        self._check_sink(DEAD, list(_read(world, DEAD, self._topic)))
        if self.onward:
            self._check_sink(self.onward.name, list(_read(world, names.repartition(GROUP, self.onward.name))))

    def check_calls(self):
        scenario = self._world.scenario
        is_cut = not self._exact and scenario.metadata_limit < 4096
        may_redo = scenario.has_zombies or is_cut or not self._commits
        # If a skip takes a record that had run before a crash, its duplicates are first called in the second run.
        reveals = self._world.operator.skipped and any(isinstance(step, Distinct) for step in self._steps)
        order = OneAtATime() if scenario.supersede or reveals else KeyOrder()
        # A zombie may still call a record that its successor has skipped.
        unordered = {id for _, id in self._world.operator.skipped} if scenario.has_zombies else ()
        for step, items in self._serial.calls.items():
            if calls := [call for call in self._world.service.calls if call.step == step and call.id not in unordered]:
                inputs = [Input(item.id, item.key, item.partition, item.offset) for item in items]
                History(inputs, calls, commits=self._commits).check(order, *([] if may_redo else [NoRedo()]))

    def check_parts(self):
        for step in self._steps:
            if isinstance(step, Parts):
                step.check(self._world.service, self._serial.calls[step.name])

    def check_states(self):
        for step in _lasting_stores(self._steps):
            states = self._serial.states
            expected = {key: state[step.name][0] for key, state in states.items() if step.name in state}
            History().check(SerialResults(expected, self._world.final_states[step.name]))

    def _check_sink(self, sink, written):
        expected, undone = self._serial.outputs[sink], self._serial.undone[sink]
        if not (expected or written):
            return
        ordered = not any(sink in step.unordered() for step in self._steps)
        rekeyed = self.onward and sink == self.onward.name
        # Order holds within one partition of the topic that is read back, so for each pair of old and new key.
        lane = (lambda item: (item.key, self.onward.new_key(item))) if rekeyed else (lambda item: item.key)
        inputs = [Input(item.id, lane(item), item.partition, item.offset) for item in (*expected, *undone)]
        outputs = [Output(item.id, branch=sink, at=at) for item, at in written]
        failing = {item.id for item in undone} - {item.id for item in expected}
        inputs = list({record.id: record for record in reversed(inputs)}.values())[::-1]
        history = History(inputs, (), outputs, self._commits, [sink], failing)
        checkers = [SerialResults(_results(expected, rekeyed), _results((item for item, _ in written), rekeyed))]
        checkers += [NoLoss(skips=True)] if inputs else []
        checkers += [WholeRecords()] if failing else []
        checkers += [ExactlyOnce()] if self._exact and outputs else []
        checkers += [KeyOrder(repeats=not self._exact)] if ordered and inputs and outputs else []
        try:
            history.check(*checkers)
            if not self._exact and not self._world.scenario.has_zombies:
                last = SerialResults({i.key: i.id for i in expected}, {item.key: item.id for item, _ in written})
                history.check(last)  # Whatever was repeated, each key's last write wins.
        except Broken as broken:
            raise Broken(f"in {sink}:\n{broken}") from None


def _results(items, rekeyed):
    results = defaultdict(set)
    for item in items:
        results[item.id].add((None if rekeyed else item.key, item.sum))
    return results


def _lasting_stores(steps):
    return [step for step in steps if isinstance(step, Checksum) and not step.ttl]


async def read_states(world):
    """What `app.get` says of every key in each store that has no expiry."""
    states, keys = {}, [f"k{number}" for number in range(world.scenario.keys)]
    for steps in world.scenario.stages:
        for step in _lasting_stores(steps):
            states[step.name] = found = {}
            for key, process in ((key, process) for key in keys for process in world.processes()):
                with suppress(NotLocal):
                    value = await process.launch.app.get(step.store, key)
                    found[key] = None if value == {} else value
        onward = getattr(steps[-1], "onward", steps[-1])
        keys = [f"{onward.name}-{number}" for number in range(onward.keys)] if isinstance(onward, KeyBy) else []
    return states


def lifecycles(process):
    return list(process.worker.membership.lifecycles.values())


def followers(process):
    return list(process.worker.membership.followers.by_task.values())


def _is_moving(process):
    membership = process.worker.membership
    copying = any(follower.lag != 0 for follower in followers(process))
    return membership.leaving or membership.moves.awaited or membership.moves.again or copying


def check_standbys(world):
    """At rest each stateful task has as many copies as it should, and each holds exactly what the owner's file does."""
    processes = world.processes()
    wanted = min(world.settings.standby_replicas, len(processes) - 1)
    for owner, lifecycle in ((process, each) for process in processes for each in lifecycles(process)):
        copies = [each for process in processes for each in followers(process) if each.id == lifecycle.id]
        if len(copies) != wanted * lifecycle.stage.stateful:
            raise Broken(f"{lifecycle.id} of {owner.name} has {len(copies)} standbys, and {wanted} were asked for")
        for copy in copies:
            if _rows(copy.disk) != _rows(lifecycle.driver.state.disk):
                raise Broken(f"a standby of {lifecycle.id} differs from the state of {owner.name}")


def _rows(disk):
    return disk._query("SELECT * FROM rows")


def all_in_place(processes, workers):
    """Whether every worker is up, in the group, and running its tasks, and no task is on its way to another."""
    return len(processes) == workers and all(
        process.worker.started.is_set()
        and process.worker.membership.stable.is_set()
        and not (process.worker.context.shutdown.begun.is_set() or process.dead)
        and not (process.broker._link.frozen or process.broker._link.silent or process.broker._link.stale_ends)
        and not _is_moving(process)
        and not process.worker.controls.board.records
        and not any(job.dropped for job in process.worker.capacity.runners.calling())
        and all(
            lifecycle.task and not (lifecycle.task.timers and lifecycle.task.timers.firing)
            for lifecycle in lifecycles(process)
        )
        for process in processes
    )


def check_at_rest(processes):
    """With nothing left to do, a worker holds nothing."""
    for process in processes:
        capacity, tasks = process.worker.capacity, [lifecycle.task for lifecycle in lifecycles(process)]
        held = {
            "records": capacity.buffer.used.records,
            "bytes": capacity.buffer.used.size,
            "pinned state": capacity.buffer.used.state,
            "slots": capacity.runners.scheduler.running + capacity.runners.scheduler.lent,
            "tenants": len(capacity.runners.tenants._calls) + capacity.runners.scheduler.tenants.count,
            "lanes": sum(len(task.lanes.tails) for task in tasks),
            "holds": sum(len(task.holds) for task in tasks),
            "checkpoints": sum(len(task.checkpoints.by_key) for task in tasks if task.checkpoints),
        }
        if any(held.values()):
            raise Broken(f"{process.name} has drained, and still counts {held}")


def report_stuck(processes):
    """The faults have long ended, so no verdict excuses this."""
    lines = [f"{process.name} says: {process.launch.app.status().verdict}" for process in processes]
    lines += [
        f"{process.name} {lifecycle.id}: {_describe(lifecycle.task)}"
        for process in processes
        for lifecycle in lifecycles(process)
    ]
    raise Broken("\n".join(["the workers never finished their work", *lines]))


def _describe(task):
    if task is None:
        return "no task"
    positions = [(queue.next_offset, queue.position, queue.end) for queue in task.queues]
    return f"holds={task.holds} jobs={task.jobs()} parked={task.parked} dirty={task.dirty} at={positions}"
