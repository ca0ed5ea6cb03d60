"""One seed in ten supersedes records, and another has retries that must keep their schedule."""

import asyncio
from collections import defaultdict
from dataclasses import dataclass
from random import Random

from asyncstreams import Retry
from tests.simulation.service import Flaky
from tests.simulation.steps import Call, Checksum, Sink, Split, Step, roll
from tests.support.waits import Try

ZOMBIES = ("freeze", "outage", "late", "slow", "silence")
DELAY = 1.5
RAN = "ran"  # The sink that has each record which was not superseded.


class Attempts:
    """Notes each try, and whether the commit that was open at each earlier one has been made."""

    def __init__(self):
        self.tries = []
        self._commits = defaultdict(list)
        self._rounds = defaultdict(int)

    def note(self, id, ctx, *, fails):
        """A record may run again after a success, and then its count starts again."""
        commits = self._commits[known := (id, self._rounds[id])]
        made = [at for at, (cache, version) in enumerate(commits, 1) if cache._saved >= version]
        self.tries.append(Try(known, ctx.attempt, asyncio.get_running_loop().time(), max(made, default=0)))
        cache = ctx._job.task.cache
        commits.append((cache, cache._version))
        self._rounds[id] += not fails


@dataclass
class Stubborn(Step):
    """One event in four passes only at its third attempt."""

    def build(self, stream, topology, service):
        async def insist(record, ctx):
            fails = ctx.attempt < 3 and not roll(self.name, record.value.id, 4)
            service.attempts.note(record.value.id, ctx, fails=fails)
            if fails:
                raise Flaky
            ctx.emit(record.value)

        service.attempts = Attempts()
        return stream.process(insist, name=self.name, retry=Retry(None, delay=DELAY, max_delay=DELAY, jitter=0))


def vary(scenario, seed):
    random = Random(f"waits {seed}")
    if seed % 10 == 4:
        _add_long_retries(scenario, random)
    elif seed % 10 == 9:
        _add_superseding(scenario, random)


def _add_long_retries(scenario, random):
    """A worker that has lost its task without knowing it would go on with a schedule of its own."""
    scenario.overflow, scenario.order = "park", "key"
    scenario.long_wait = random.choice((1, 1, 30))
    scenario.faults = [fault for fault in scenario.faults if fault not in ZOMBIES]
    scenario.stages[0].insert(0, Stubborn("stubborn"))


def _add_superseding(scenario, random):
    """The model is given the records that ran. That takes one exact stage, which does not go by time."""
    scenario.supersede = random.choice(("waiting", "running"))
    scenario.overflow, scenario.order = random.choice(("wait", "park")), "key"
    scenario.long_wait = random.choice((0.04, 1, 30))
    scenario.settings["guarantee"] = "exactly_once"
    steps = [step for step in scenario.stages[0] if isinstance(step, Call | Split | Sink | Checksum)]
    steps = [step for step in steps if not getattr(step, "ttl", None)]
    scenario.stages = [[Sink(RAN), Checksum("total", waits=True), *steps, Sink("last")]]
    beside, scenario.beside, scenario.backfill = scenario.beside, None, False
    at, arrivals = 0.0, []
    for arrival in scenario.arrivals:
        at += random.choice((0, 0, 1, 1, 5)) * scenario.call_latency * random.random()
        if not (beside and arrival.topic == beside.name):
            arrivals.append(arrival._replace(at=at))
    scenario.arrivals = arrivals
