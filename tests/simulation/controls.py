"""In one seed in six an operator pauses, tunes, retries and skips during the storm. Only skips may change results."""

import asyncio
import math
from random import Random

import msgspec

from asyncstreams import Limit
from asyncstreams._broker.memory import MemoryBroker
from asyncstreams._control.controls import Controls
from asyncstreams._environment import Environment
from asyncstreams._formats import letters
from tests.simulation.model import DEAD, Event
from tests.simulation.steps import Call, Checksum
from tests.support.checkers import History
from tests.support.controls import Asked, NoCallUnderPause, Paused, SkipsOne

_SKIPPED = "Skipped: by a control: "
_HARMLESS = {"crash", "stop", "rebalance", "compact", "lost disk", "stale disk", "damaged disk"}  # To a reader.
_decode = msgspec.json.Decoder(Event).decode


def is_operated(seed):
    return seed % 6 == 5


class Operator:
    def __init__(self, world, seed):
        self.pauses = []
        self.skips = []
        self.is_pausing = False
        self._world = world
        self._random = Random(f"operator {seed}")
        self._is_there = is_operated(seed)
        broker = MemoryBroker(world.cluster, world.settings)
        environment = Environment(lambda _: broker, world.wall, random=self._random)
        self._control = Controls(world.plan, world.settings, broker, environment, patience=0)
        self._steps = [node.name for stage in world.plan.stages for node in stage.nodes if node.function]
        self._keys = {each.event.id: each.key for each in world.scenario.arrivals if each.event and each.event.id}

    @property
    def skipped(self):
        """The reason and the id of each record that a skip has taken."""
        found = (letters.decode(record)[1] for _, record, _ in self._world.ledger.topic(DEAD))
        skipped = (letter for letter in found if letter.error.startswith(_SKIPPED))
        return [(letter.error.removeprefix(_SKIPPED), _decode(letter.record.value).id) for letter in skipped]

    async def work(self):
        if self._is_there:
            await asyncio.gather(self._keep_pausing(), self._keep_meddling())

    def check(self):
        world = self._world
        # Only these make each of their calls at once. Others make them from inside a handler that is running.
        steps = {step.name for stage in world.scenario.stages for step in stage if type(step) in (Call, Checksum)}
        calls = [call for call in world.service.calls if call.step in steps]
        if calls and self.pauses:
            grace = 1 if _HARMLESS.issuperset(world.scenario.faults) else math.inf
            History(calls=calls).check(NoCallUnderPause(self.pauses, grace))
        if self.skips:
            History().check(SkipsOne(self.skips, self.skipped))

    async def _keep_pausing(self):
        world, random = self._world, self._random
        for _ in range(random.randint(1, 3)):
            await asyncio.sleep(random.choice((0, 0.3, 2)) * random.random())
            selector, covers = self._selection()
            await self._control.pause(**selector)
            self.is_pausing = True
            began, running = world.loop.time(), {process.name for process in world.processes()}
            await asyncio.sleep(random.choice((0.1, 3, 5)) * random.random())
            self.pauses.append(Paused(began, world.loop.time(), covers, running))
            await self._control.resume(**selector)
            self.is_pausing = False

    def _selection(self):
        key = self._random.choice(sorted(self._keys.values()))
        first_stage = {step.name for step in self._world.scenario.stages[0]}

        def is_of_key(call):
            return call.step in first_stage and self._keys.get(call.id) == key

        choices = [({}, lambda _: True), ({"key": key}, is_of_key)]
        if self._steps:
            step = self._random.choice(self._steps)
            choices.append(({"step": step}, lambda call: call.step == step))
        return self._random.choice(choices)

    async def _keep_meddling(self):
        random, scenario = self._random, self._world.scenario
        is_modelled = len(scenario.stages) == 1 and not (scenario.supersede or scenario.beside)
        has_schedule = self._world.service.attempts is not None
        for _ in range(random.randint(1, 5)):
            await asyncio.sleep(random.choice((0, 0.3, 2)) * random.random())
            if is_modelled and self._world.plan.stages[0].transactional and random.random() < 0.7:
                await self._skip()
            elif self._steps and random.random() < 0.7:
                step = random.choice(self._steps)
                await self._control.set(step, **random.choice(({"concurrency": 1}, {"rate": Limit(40)})))
                self._world.count("set")
                await asyncio.sleep(random.random())
                await self._control.unset(step)
            elif not has_schedule:
                await self._control.retry()
                self._world.count("retry")

    async def _skip(self):
        world = self._world
        key = self._random.choice(sorted(self._keys.values()))
        reason = f"skip {len(self.skips)}"
        await self._control.skip(key=key, reason=reason)
        produced = [record for _, record, _ in world.ledger.topic(world.plan.stages[0].topics[0])]
        self.skips.append(Asked(reason, [_decode(each.value).id for each in produced if each.key == key.encode()]))
