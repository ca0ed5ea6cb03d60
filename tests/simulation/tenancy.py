"""The tenants and keyed limits of a scenario. They change who goes first, and must change no result."""

from dataclasses import replace
from itertools import takewhile
from random import Random

from asyncstreams import Limit
from tests.simulation.steps import PATIENT, Call, Checksum, KeyBy, Sink, Split, roll
from tests.support.checkers import History
from tests.support.fairness import TenantCap


def tenant_of(id):
    """A key's records belong to several tenants. What a record is split into stays with its tenant."""
    return ("large", "large", "large", "small", "other")[roll("tenant", id.partition(".")[0], 5)]


def _of_event(event):
    return tenant_of(event.id)


class Taking(Call):
    """Its handler begins by taking from its tenant's bucket, and may be parked while it waits."""

    def __init__(self, step, limit):
        super().__init__(step.name, step.poison, step.options)
        self._limit = limit

    def build(self, stream, topology, service):
        async def call(event):
            await self._limit.take(key=_of_event(event))
            await service.call(self.name, event.id, self.options.get("timeout"))
            return self._answer(event)

        return stream.map(call, name=self.name, **{"retry": PATIENT} | self.options)


class Tenancy:
    def __init__(self, seed, stages):
        random = Random(f"tenants {seed}")
        self.options = {}
        if random.random() < 0.25:
            self.options = {"tenant": _of_event, "tenant_concurrency": random.choice((None, 1, 3))}
        for stage in stages:
            for at, step in enumerate(stage):
                if isinstance(step, KeyBy):
                    stage[at] = replace(step, options=self.options)
                elif type(step) is Call and random.random() < 0.15:
                    stage[at] = _limited(step, Limit(4, per=0.5, key=_of_event), takes=random.random() < 0.5)
        # Further on, an event's id may not tell the record that it came of.
        keeps_ids = takewhile(lambda step: isinstance(step, Call | Split | Sink | Checksum), stages[0])
        self._capped = {step.name for step in keeps_ids}

    def __repr__(self):
        return f"up to {self.options['tenant_concurrency']} calls each" if self.options else "none"

    def check(self, calls):
        calls = [call for call in calls if call.step in self._capped]
        if calls and (most := self.options.get("tenant_concurrency")):
            History(calls=calls).check(TenantCap(tenant_of, most))


def _limited(step, limit, takes):
    return Taking(step, limit) if takes else replace(step, options=step.options | {"rate": limit})
