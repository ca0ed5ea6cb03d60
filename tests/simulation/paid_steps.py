"""Steps with checkpoints. A paid call answers with a number of its own, so that a repeat shows."""

import asyncio

from tests.simulation.model import Event
from tests.simulation.steps import PATIENT, Call


class PaidStep(Call):
    """A step with `checkpoint=True`, and behind it one that takes its time and may reject the event."""

    def build(self, stream, topology, service):
        paid = f"{self.name}/paid"

        async def pay(event: Event) -> tuple[Event, int]:
            return event, await service.pay(paid, event.id, self.options.get("timeout"))

        async def use(pair) -> Event:
            event, result = pair
            service.hand_over(paid, event.id, result)
            await service.call(self.name, event.id, None)
            return self._answer(event)

        stream = stream.map(pay, name=f"{self.name}-paid", checkpoint=True, **{"retry": PATIENT} | self.options)
        return stream.map(use, name=self.name, retry=PATIENT)


class PaidHandler(Call):
    """A handler that makes two checkpoints at once, and then a call that is not one."""

    def build(self, stream, topology, service):
        async def handle(record, ctx):
            event = record.value

            async def checkpoint(name):
                paid = f"{self.name}/{name}"
                service.hand_over(paid, event.id, await ctx.checkpoint(name, service.pay, paid, event.id, None))

            await asyncio.gather(checkpoint("left"), checkpoint("right"))
            await service.call(self.name, event.id, None)
            ctx.emit(self._answer(event))

        return stream.process(handle, name=self.name, checkpoint=True, retry=PATIENT)
