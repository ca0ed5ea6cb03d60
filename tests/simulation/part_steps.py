"""Steps that call the parts of an event at once."""

import asyncio

from tests.simulation.model import Event
from tests.simulation.steps import PATIENT, Call, roll
from tests.support.checkers import History, Input
from tests.support.parts import Gathered, WholeParts


class Parts(Call):
    """A poisoned event loses one of its parts, or fails to split if it has none."""

    checkpoint = False

    def build(self, stream, topology, service):
        step = f"{self.name}/part"

        def split(event):
            if not self._count(event.id):
                self._answer(event)
            return [(event, number) for number in range(self._count(event.id))]

        async def call(part) -> tuple[int, int]:
            event, number = part
            payment = await service.pay(step, (event.id, number), self.options.get("timeout"))
            if number == roll(step, event.id, self._count(event.id)):
                self._answer(event)
            return number, payment

        def join(pair) -> Event:
            event, results = pair
            numbers = [number for number, _ in results]
            now = asyncio.get_running_loop().time()
            service.gathered[self.name].append(Gathered(event.id, self._count(event.id), numbers, now))
            for number, payment in results if self.checkpoint else ():
                service.hand_over(step, (event.id, number), payment)
            return event

        options = {"retry": PATIENT, "checkpoint": self.checkpoint} | self.options
        return stream.gather(split, call, name=self.name, **options).map(join, name=f"{self.name}-join")

    def check(self, service, items):
        inputs = [Input(item.id, item.key, item.partition) for item in items]
        calls = [call for call in service.calls if call.step == f"{self.name}/part"]
        if calls or service.gathered[self.name]:
            History(inputs, calls).check(WholeParts(service.gathered[self.name]))

    def _count(self, id):
        return (0, 1, 2, 2, 3, 6)[roll(f"{self.name}/count", id, 6)]


class PaidParts(Parts):
    checkpoint = True
