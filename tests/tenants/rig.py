"""A service that notes its calls. A value is `TENANT-N`."""

import asyncio
from collections import Counter

from asyncstreams import Reject
from tests.support.checkers import Call, History, Input


def tenant_of(value):
    return value.partition("-")[0]


class Service:
    def __init__(self, latency=1.0):
        self.history = History(inputs=[], calls=[])
        self.rejects = set()  # Tenants.
        self.harness = None
        self._latency = latency
        self._sent = Counter()

    def now(self):
        return self.harness.now.timestamp()

    async def call(self, value: str, step="") -> str:
        started = self.now()
        await asyncio.sleep(self._latency)
        self.history.calls.append(Call(value, started, self.now(), step=step))
        if tenant_of(value) in self.rejects:
            raise Reject("no")
        return value

    async def send(self, tenant, count=1, keys=None):
        """Each record has a key of its own, unless `keys` says how many there are."""
        for _ in range(count):
            number = self._sent[tenant]
            self._sent[tenant] += 1
            key = f"{tenant}-{number % keys if keys else number}"
            self.history.inputs.append(Input(f"{tenant}-{number}", key, at=self.now()))
            await self.harness.send("in", f"{tenant}-{number}", key=key, wait=False)
        await self.harness.advance()

    def waited(self, value):
        """From its arrival to its first call."""
        arrived = next(record.at for record in self.history.inputs if record.id == value)
        return min(call.started for call in self.history.calls if call.id == value) - arrived

    def called(self, tenant=None, step=""):
        return [call.id for call in self.history.calls if call.step == step and tenant in (None, tenant_of(call.id))]
