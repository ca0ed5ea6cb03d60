"""The scheduler and the table of a task's phases, against simple models."""

import random
from collections import Counter, deque
from itertools import pairwise, product

import pytest

from asyncstreams import Limit, Retry, Topology
from asyncstreams._broker.protocol import Partition
from asyncstreams._core.job import Item, Job, Owner
from asyncstreams._core.phase import Life, Phase
from asyncstreams._core.scheduler import Scheduler
from asyncstreams.testing import Harness
from tests.flow.rig import Spy, outputs

IN = Partition("in", 0)


class Model:
    """Plays the runners. Each job of each task needs one call, and some a second, as after a retry."""

    def __init__(self, tasks, slots):
        class Queue(Owner):
            def __init__(self, number):
                super().__init__("app", "in", Partition("in", number))
                self.jobs = deque()

            def next_job(self):
                job = self.jobs.popleft() if self.jobs else None
                self.has_turn = bool(self.jobs)
                return job

            def may_start(self, job):
                return True

        self.scheduler = Scheduler(slots, self._wake)
        self.tasks = [Queue(number) for number in range(tasks)]
        self.calling, self.called, self.added = [], [], 0

    def add(self, task):
        self.added += 1
        task.jobs.append(Job(task, IN, None, None, Item(None, None, None, 0, ()), None, {}, self.added))
        self.scheduler.schedule(task)

    def end_call(self, job):
        self.calling.remove(job)
        self.scheduler.running -= 1
        self.scheduler.wake()

    def pull(self):
        """Runs only if the scheduler has asked for a runner, so that a lost wake-up leaves work undone."""
        scheduler = self.scheduler
        while scheduler.pulling and scheduler.has_work:
            if (job := scheduler.next_job()) is None:
                continue
            if scheduler.has_free_slot:
                scheduler.running += 1
                self.calling.append(job)
                self.called.append(job)
            else:
                scheduler.wait_for_slot(job)
        scheduler.pulling = 0

    def _wake(self):
        assert not self.scheduler.pulling
        self.scheduler.pulling = 1


@pytest.mark.plain
@pytest.mark.parametrize("seed", range(30))
def test_the_scheduler_fills_its_slots_and_gives_each_job_once_in_its_tasks_order(seed):
    chance = random.Random(seed)
    slots = chance.choice([1, 2, 5])
    model, resumed = Model(chance.choice([1, 3, 6]), slots), []
    for step in range(2000):
        if step < 300 and chance.random() < 0.55:
            model.add(chance.choice(model.tasks))
        elif model.calling:
            model.end_call(job := chance.choice(model.calling))
            if job not in resumed and chance.random() < 0.2:
                resumed.append(job)
                model.scheduler.resume(job)
        model.pull()
        waiting = model.added + len(resumed) - len(model.called)
        assert len(model.calling) == min(slots, len(model.calling) + waiting)
    assert model.scheduler.at_rest
    assert Counter(job.entry for job in model.called) == Counter(
        [*range(1, model.added + 1), *(j.entry for j in resumed)]
    )
    for task in model.tasks:
        firsts = [job.entry for job in dict.fromkeys(model.called) if job.task is task]
        assert firsts == sorted(firsts)


@pytest.mark.plain
@pytest.mark.parametrize(("tasks", "slots"), [(2, 1), (3, 2), (5, 7), (8, 3)])
def test_tasks_with_backlogs_take_even_turns(tasks, slots):
    chance, model = random.Random(tasks), Model(tasks, slots)
    for number, task in enumerate(model.tasks):
        for _ in range(100 * (number + 1)):
            model.add(task)
    model.pull()
    while model.tasks[0].jobs:
        model.end_call(chance.choice(model.calling))
        model.pull()
        turns = Counter(job.task for job in model.called)
        assert max(turns.values()) - min(turns[task] for task in model.tasks) <= 1


@pytest.mark.parametrize("seed", range(6))
async def test_slots_are_all_used_and_all_returned_whatever_becomes_of_the_calls(seed):
    """The real runners, with calls that fail, time out and wait for a limit first."""
    chance, limit = random.Random(seed), Limit(5)
    slots = chance.choice([1, 3, 8])
    work = Spy(lambda _, call: OSError() if call < 3 and chance.random() < 0.3 else None, lambda _: chance.random())

    async def call(value):
        result = await work(value)
        if value % 5 == 0:
            await limit.take()
        return result

    topology = Topology("slots", concurrency=slots)
    topology.source("in", value=int).map(call, timeout=0.9, retry=Retry(None)).sink("out")
    async with Harness(topology, partitions=3) as harness:
        for value in range(40):
            await harness.send("in", value, key=str(value % 20), wait=False)
        await harness.advance(120)
        assert (work.peak, sorted(outputs(harness))) == (slots, list(range(40)))
        assert (harness.status().running, harness.status().buffered) == (0, 0)


LIVES = [
    [Phase.FOLLOWING, Phase.FENCING, Phase.RESTORING, Phase.RUNNING, Phase.DRAINING],
    [Phase.RUNNING, Phase.SUSPENDED, Phase.RUNNING],
    [Phase.SUSPENDED, Phase.DRAINING],
]


@pytest.mark.parametrize(("start", "end"), list(product(Phase, Phase)), ids=lambda phase: phase.name)
def test_a_task_moves_only_along_its_life_and_may_close_at_any_time(start, end):
    life = Life()
    life.phase = start
    if end in (start, Phase.CLOSED) or any((start, end) in pairwise(phases) for phases in LIVES):
        life.move(end)
        assert life.phase is end
    else:
        with pytest.raises(RuntimeError, match=f"from {start.name} to {end.name}"):
            life.move(end)
        assert life.phase is start
