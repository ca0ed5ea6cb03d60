"""Random pipelines with every step option, against handlers that fail in every way.

`FLOW_SEEDS=0:3000 pytest tests/flow/test_mixed_options.py` runs more seeds, or one that failed.
"""

import asyncio
import math
import os
from collections import Counter
from random import Random

import pytest

from asyncstreams import Breaker, Limit, Reject, Retry, RetryAfter, Store, Topology
from asyncstreams.testing import Harness
from tests.flow.rig import now
from tests.support.checkers import (
    Bounded,
    Call,
    ExactlyOnce,
    History,
    Input,
    KeyOrder,
    NoLoss,
    Output,
    SerialResults,
    WholeRecords,
    fold,
)

SEEDS = range(*map(int, os.environ.get("FLOW_SEEDS", "0:40").split(":")))
MISHAPS = 3  # The most times that a good record fails in one step.


class Step:
    """One step with random options. Its `poison` records always fail, and any other at most `MISHAPS` times."""

    def __init__(self, run, name):
        self.run, self.name, random = run, name, run.random
        self.kind = random.choice(["map", "map", "map_batch", "map_batch", "flat_map", "plain", "thread"])
        self.poison = {record.id for record in run.inputs if random.random() < 0.05}
        self.mishaps = Counter({record.id: random.choice([0, 0, 0, 1, MISHAPS]) for record in run.inputs})
        self.limit = random.choice([None, None, *run.limits])
        self.running = 0
        breakers = [Breaker(random.randint(1, 4), 0.3), run.breaker]
        if self.kind != "map_batch":
            breakers.append(Breaker(2, 0.3, key=lambda id: id % 3))
        self.options = {
            "name": name,
            "timeout": random.choice([None, 1]),
            # A batch fails for each of its records' mishaps.
            "retry": Retry(random.choice([None, 8 * MISHAPS + 1]), random.choice([0, 0.05]), 0.2),
            "rate": random.choice([None, None, *run.limits]),
            "concurrency": random.choice([None, 1, 3, "auto"]),
            "breaker": random.choice([None, None, *breakers]),
        }
        # Only `Reject` tells a poison record from an outage, so with these two nothing else gives one up.
        patient = self.options["breaker"] or self.options["retry"]._attempts is None
        self.verdict = Reject if patient else random.choice([Reject, ValueError])

    def follow(self, stream):
        if self.kind == "map_batch":
            size, wait = self.run.random.choice([1, 3, 8]), self.run.random.choice([0, 0.1])
            return stream.map_batch(self.handle_batch, size=size, wait=wait, **self.options)
        if self.kind == "flat_map":
            return stream.flat_map(self.generate, **self.options)
        if self.kind == "map":
            return stream.map(self.handle, **self.options)
        return stream.map(self.handle_plainly, run_in="thread" if self.kind == "thread" else None, **self.options)

    def mishap(self, id):
        if id in self.poison:
            return self.verdict()
        if self.mishaps[id] <= 0:
            return None
        self.mishaps[id] -= 1
        kinds = [OSError(), RetryAfter(0.2), asyncio.CancelledError(), TimeoutError()]
        return kinds[(id + self.mishaps[id]) % 4]

    def handle_plainly(self, id):
        if error := self.mishap(id):
            raise error
        return id

    async def handle(self, id):
        await self.call([id], self.mishap(id))
        return id

    async def generate(self, id):
        yield await self.handle(id)

    async def handle_batch(self, ids):
        errors = [self.mishap(id) for id in ids]
        whole = self.run.random.random() < 0.5
        await self.call(ids, next(filter(None, errors), None) if whole else None)
        return [error or id for id, error in zip(ids, errors, strict=True)]

    async def call(self, ids, error):
        run, started = self.run, now()
        self.running += 1
        run.samples[self.name].append(self.running)
        try:
            if self.limit:
                await self.limit.take(run.random.choice([1, 2, 9]), key=run.random.choice([None, ids[0] % 2]))
                if run.random.random() < 0.1:
                    self.limit.refund(1)
                    self.limit.pause(0.1)
            hangs = isinstance(error, TimeoutError) and self.options["timeout"]
            await asyncio.sleep(math.inf if hangs else run.random.choice([0, 0.01, 0.4]))
        finally:
            self.running -= 1
            run.calls += [Call(id, started, now(), run.life, self.name) for id in ids]
        if error:
            raise error


class Run:
    def __init__(self, seed):
        self.random = random = Random(seed)
        keys = random.choice([1, 4, 30])
        self.inputs = [Input(id, str(random.randrange(keys))) for id in range(24)]
        self.limits = [Limit(random.choice([2, 8]), 0.1), Limit(1, 0.02, "worker")]
        self.breaker = Breaker(3, 0.2)
        self.steps = [Step(self, f"step{number}") for number in range(random.randint(1, 3))]
        self.calls, self.samples, self.life = [], {step.name: [0] for step in self.steps}, 0
        self.stateful = random.random() < 0.5

    def topology(self):
        random, checksum = self.random, Store("checksum", int)

        def sum_up(record, ctx):
            ctx.state(checksum).set(fold(ctx.state(checksum).get(0), record.value))
            ctx.emit([record.value, ctx.state(checksum).get()])

        settings = {"concurrency": random.choice([1, 2, 50]), "buffer_records": random.choice([3, 100])}
        topology = Topology("flow", dead_letter="dead", guarantee="exactly_once", **settings)
        stream = source = topology.source("in", value=int, overflow=random.choice(["wait", "wait", "park"]))
        (source.process(sum_up, stores=[checksum]) if self.stateful else source.map(lambda id: [id])).sink("early")
        for step in self.steps:
            stream = step.follow(stream)
        stream.sink("late")
        return topology

    async def feed(self, harness):
        for record in self.inputs:
            await harness.send("in", record.id, key=record.key, wait=False)
            if self.random.random() < 0.3:
                await harness.advance(self.random.random())
            if self.random.random() < 0.03:
                await harness.restart(crash=self.random.random() < 0.5)
                self.life += 1

    def history(self, harness):
        early = [Output(*record.value)._replace(branch="early") for record in harness.read("early")]
        late = [Output(record.value, branch="late") for record in harness.read("late")]
        failing = {id for step in self.steps for id in step.poison}
        letters = [int(letter.record.value) for letter in harness.dead_letters]
        return History(self.inputs, self.calls, early + late, (), ("early", "late"), failing, letters, self.samples)

    def checkers(self):
        permits = {step.name: step.options["concurrency"] for step in self.steps}
        yield from (KeyOrder(), NoLoss(), ExactlyOnce())
        yield Bounded(**{name: most if isinstance(most, int) else math.inf for name, most in permits.items()})
        if self.calls or any(step.poison for step in self.steps):
            yield WholeRecords()
        if self.stateful:
            yield SerialResults()


@pytest.mark.parametrize("seed", SEEDS)
async def test_each_record_has_one_outcome_whatever_the_options(seed):
    run = Run(seed)
    async with Harness(run.topology(), partitions=run.random.randint(1, 3)) as harness:
        await run.feed(harness)
        for _ in range(300):
            if len(harness.read("late")) + len(harness.dead_letters) >= len(run.inputs):
                break
            await harness.advance(3)
        await harness.advance(3)
        run.history(harness).check(*run.checkers())
