"""The pieces of a random topology. Each says twice what it does: to the engine in `build`, to the model in `run`.

What a record is fated to do, such as fail or fan out, follows from its id. How long a call takes, and whether an
attempt fails in passing, is left to the `service`, and must make no difference to the results.
"""

from dataclasses import dataclass, field

from asyncstreams import Reject, Retry, Store
from tests.simulation.model import Event
from tests.simulation.service import Flaky
from tests.support.checkers import fold

PATIENT = Retry(None, delay=0.02, max_delay=0.3, on=(Flaky, TimeoutError))


def roll(name, id, sides):
    """A die that always falls the same for one step and one event."""
    return fold(0, f"{id}/{name}") // 7 % sides


@dataclass
class Step:
    name: str

    def build(self, stream, topology, service):
        """Adds the step to `stream`, and returns the stream that goes on."""
        raise NotImplementedError

    def run(self, turn, item):
        """The items that go on."""
        return [item]

    def meet(self, turn, item):
        """Takes a record of the stage's other input."""

    def fire(self, turn, time):
        """Handles whatever is due by `time`."""

    def unordered(self):
        """Its sinks whose order is not promised."""
        return ()


@dataclass
class Call(Step):
    """An async step. One event in `poison` is rejected."""

    poison: int = 0
    options: dict = field(default_factory=dict)

    def build(self, stream, topology, service):
        async def call(event: Event) -> Event:
            await service.call(self.name, event.id, self.options.get("timeout"))
            return self._answer(event)

        return stream.map(call, name=self.name, **{"retry": PATIENT} | self.options)

    def run(self, turn, item):
        turn.calls.append((self.name, item))
        turn.failed |= self._is_poison(item.id)
        return [item]

    def _is_poison(self, id):
        return bool(self.poison) and not roll(self.name, id, self.poison)

    def _answer(self, event):
        if self._is_poison(event.id):
            raise Reject("poison")
        return event


class Plain(Call):
    def build(self, stream, topology, service):
        def plain(event: Event) -> Event:
            service.stumble(self.name, event.id)
            return self._answer(event)

        return stream.map(plain, name=self.name, retry=PATIENT)


class Batch(Call):
    def build(self, stream, topology, service):
        async def batch(events):
            await service.call(self.name, None, None)
            if len(events) % 2:  # The engine must find the poison by halving the batch.
                return [self._answer(event) for event in events]
            return [Reject("poison") if self._is_poison(event.id) else event for event in events]

        return stream.map_batch(batch, name=self.name, retry=PATIENT, **self.options)


class Split(Step):
    def build(self, stream, topology, service):
        def split(event):
            return (Event(id, event.sum) for id in self._children(event.id))

        return stream.flat_map(split, name=self.name)

    def run(self, turn, item):
        return [item._replace(id=id) for id in self._children(item.id)]

    def _children(self, id):
        return [f"{id}.{number}" for number in range((0, 1, 1, 1, 2, 3)[roll(self.name, id, 6)])]


class Sink(Step):
    def build(self, stream, topology, service):
        stream.sink(self.name, value=Event)
        return stream

    def run(self, turn, item):
        turn.write(self.name, item)
        return [item]


@dataclass
class Checksum(Step):
    """Keeps the key's running checksum in a store, and now and then deletes it. `ttl` is in milliseconds."""

    waits: bool = False
    ttl: int | None = None

    def __post_init__(self):
        self.store = Store(self.name, int, ttl=self.ttl and self.ttl / 1000)

    def build(self, stream, topology, service):
        def update(record, ctx):
            event, state = record.value, ctx.state(self.store)
            service.identify(self.name, event.id, ctx.id)
            total = fold(state.get(0), event)
            state.set(total) if roll(self.name, event.id, 8) else state.delete()
            ctx.emit(Event(event.id, total))

        async def update_and_wait(record, ctx):
            update(record, ctx)
            await service.call(self.name, record.value.id, None)

        handler = update_and_wait if self.waits else update
        return stream.process(handler, stores=[self.store], name=self.name, retry=PATIENT)

    def run(self, turn, item):
        turn.calls.append((self.name, item))
        total, written = turn.state.pop(self.name, (0, 0))
        expired = self.ttl and written + self.ttl <= item.stamp
        total = fold(0 if expired else total, Event(item.id, item.sum))
        if roll(self.name, item.id, 8):
            turn.state[self.name] = (total, item.stamp)
        return [item._replace(sum=total)]


class Reduce(Step):
    def build(self, stream, topology, service):
        def add(total, event):
            return Event(event.id, fold(total.sum, event))

        return stream.reduce(add, name=self.name, value=Event).changes()

    def run(self, turn, item):
        if self.name in turn.state:
            item = item._replace(sum=fold(turn.state[self.name], Event(item.id, item.sum)))
        turn.state[self.name] = item.sum
        return [item]


class TableJoin(Step):
    """Joins the topic of its name, in which a `sum` of 0 stands for a tombstone."""

    def build(self, stream, topology, service):
        return stream.left_join(topology.table(self.name, value=Event)).map(_mix, name=f"{self.name}-mix")

    def meet(self, turn, item):
        turn.state[self.name] = item.sum

    def run(self, turn, item):
        return [item._replace(sum=fold(item.sum, turn.state.get(self.name, 0)))]


class GlobalJoin(Step):
    """Joins the topic of its name, which holds `ROWS`."""

    ROWS = {f"g{number}": number + 1 for number in range(20)}  # noqa: RUF012

    def build(self, stream, topology, service):
        table = topology.global_table(self.name, value=Event)
        return stream.left_join(table, on=lambda event: self._wanted(event.id)).map(_mix, name=f"{self.name}-mix")

    def run(self, turn, item):
        return [item._replace(sum=fold(item.sum, self.ROWS.get(self._wanted(item.id), 0)))]

    def _wanted(self, id):
        return f"g{roll(self.name, id, 25)}"


def _mix(pair) -> Event:
    event, row = pair
    return Event(event.id, fold(event.sum, row.sum if row else 0))


@dataclass
class KeyBy(Step):
    """Ends a stage. The model writes to a sink named after it, with the old key."""

    keys: int = 1
    overflow: str = "wait"
    options: dict = field(default_factory=dict)

    def build(self, stream, topology, service):
        return stream.key_by(self.new_key, name=self.name, key=str, value=Event, overflow=self.overflow, **self.options)

    def run(self, turn, item):
        turn.write(self.name, item)
        return []

    def new_key(self, event):
        return f"{self.name}-{roll(self.name, event.id, self.keys)}"
