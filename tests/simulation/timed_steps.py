"""The pieces that follow time. Each is a side branch that ends in sinks of its own. Times are in milliseconds."""

from dataclasses import dataclass

from asyncstreams import Hopping, Session, Sliding, Store
from tests.simulation.model import DUSK, Event
from tests.simulation.steps import PATIENT, KeyBy, Step, roll
from tests.support.checkers import fold


def _ms(moment):
    return round(moment.timestamp() * 1000)


def _typed(event) -> Event:
    return event


@dataclass
class Timed(Step):
    waits: bool = False

    def _sink(self, stream, name, service):
        async def wait(event):
            await service.call(name, None, None)

        (stream.for_each(wait, name=f"{name}-wait", retry=PATIENT) if self.waits else stream).sink(name, value=Event)


class Timers(Timed):
    """Sets, moves, cancels and renews two timers, which share a checksum with the records, so any swap shows."""

    def build(self, stream, topology, service):
        store = Store(f"{self.name}-sum", int)

        def note(ctx, what):
            ctx.state(store).set(total := fold(ctx.state(store).get(0), what))
            return total

        def on_record(record, ctx):
            note(ctx, record.value.id)
            name, delay = self._plan(record.value.id)
            ctx.cancel(name) if delay is None else ctx.schedule(name, at=record.timestamp_ms + delay)

        def on_timer(timer, ctx):
            total = note(ctx, (timer.name, _ms(timer.due)))
            ctx.emit(Event(f"{timer.key}!{total}", total))
            if not total % 4:
                ctx.schedule(timer.name, at=_ms(timer.due) + 30)

        self._sink(stream.process(on_record, [store], on_timer, name=self.name), self.name, service)
        return stream

    def run(self, turn, item):
        total, timers = turn.state.get(self.name, (0, {}))
        name, delay = self._plan(item.id)
        timers = {other: timer for other, timer in timers.items() if other != name}
        if delay is not None:
            timers[name] = (max(item.timestamp + delay, item.stamp), name, item.timestamp + delay)
        turn.state[self.name] = (fold(total, item.id), timers)
        return [item]

    def fire(self, turn, time):
        total, timers = turn.state.get(self.name, (0, {}))
        timers = dict(timers)
        while timers and min(timers.values())[0] <= time:
            fires, name, due = min(timers.values())
            del timers[name]
            total = fold(total, (name, due))
            turn.announce(self.name, f"{turn.key}!{total}", total, due)
            if not total % 4:
                timers[name] = (max(due + 30, fires - 1), name, due + 30)
        turn.state[self.name] = (total, timers)

    def _plan(self, id):
        return "ab"[roll("name", id, 2)], (None, 0, 7, 40, 150, 900)[roll(self.name, id, 6)]


@dataclass
class Alarms(Timed):
    """A timer for each record, which must fire once. When is open on the wall clock, and behind a repartition."""

    clock: str = "event"

    def build(self, stream, topology, service):
        def on_record(record, ctx):
            ctx.schedule(record.value.id, after=roll(self.name, record.value.id, 10) / 20, clock=self.clock)

        def on_timer(timer, ctx):
            ctx.emit(Event(timer.name))

        self._sink(stream.process(on_record, on_timer=on_timer, name=self.name), self.name, service)
        return stream

    def run(self, turn, item):
        turn.announce(self.name, item.id, 0, item.timestamp)
        return [item]

    def unordered(self):
        return [self.name]


@dataclass
class Windows(Timed):
    """Hopping windows. With `onward`, the stage ends here and the final results go through that."""

    size: int = 100
    step: int = 100
    grace: int = 0
    onward: KeyBy | None = None

    def shape(self):
        return Hopping(self.size / 1000, self.step / 1000, self.grace / 1000)

    def build(self, stream, topology, service):
        def flatten(window) -> Event:
            return Event(f"{_ms(window.start)}-{_ms(window.end)}-{window.value}", window.value)

        windows = stream.window(self.shape())
        self.table = totals = windows.aggregate(
            int, lambda total, event: fold(total, event.id), name=self.name, merge=fold, value=int
        )
        windows.late().sink(f"{self.name}-late", value=Event)
        final = totals.final().map(flatten, name=f"{self.name}-flatten")
        self._sink(final, self.name, service)
        return self.onward.build(final, topology, service) if self.onward else stream

    def run(self, turn, item):
        turn.state[self.name] = totals = dict(turn.state.get(self.name, {}))
        if not self._add(totals, item):
            turn.write(f"{self.name}-late", item)
        return [item]

    def fire(self, turn, time):
        """A closed window is never touched again, so all can be reported at the end."""
        if time < DUSK:
            return
        for (end, start), total in sorted(self._results(turn.state.pop(self.name, {}))):
            for sink in [self.name, self.onward.name] if self.onward else [self.name]:
                turn.announce(sink, f"{start}-{end}-{total}", total, self._last_instant(end))

    def _last_instant(self, end):
        return end - 1 if isinstance(self.shape(), Hopping) else end

    def _add(self, totals, item):
        starts = range(item.timestamp // self.step * self.step, item.timestamp - self.size, -self.step)
        spans = [(start + self.size, start) for start in starts if start + self.size + self.grace > item.stamp]
        for span in spans:
            totals[span] = fold(totals.get(span, 0), item.id)
        return spans

    def _results(self, totals):
        return totals.items()


class Sessions(Windows):
    def shape(self):
        return Session(self.size / 1000, self.grace / 1000)

    def _add(self, totals, item):
        gap, at, closed = self.size, item.timestamp, item.stamp - self.size - self.grace
        near = sorted((end, start) for end, start in totals if start - gap <= at <= end + gap and end >= closed)
        span = max([at, *(end for end, _ in near)]), min([at, *(start for _, start in near)])
        if span[0] < closed:
            return False
        total, *others = [totals.pop(each) for each in near] or [0]
        for other in (*others, item.id):
            total = fold(total, other)
        totals[span] = total
        return True


class SlidingWindows(Windows):
    """Only for input that is never late."""

    def shape(self):
        return Sliding(self.size / 1000, self.grace / 1000)

    def _add(self, totals, item):
        totals[item.id] = item.timestamp
        return True

    def _results(self, totals):
        for end in {edge for at in totals.values() for edge in (at, at + self.size + 1)}:
            total = None
            for id, at in totals.items():
                if end - self.size <= at <= end:
                    total = fold(total or 0, id)
            if total is not None:
                yield (end, end - self.size), total


@dataclass
class StreamJoin(Timed):
    """An outer join with the topic of its name."""

    within: int = 50
    grace: int = 0

    def build(self, stream, topology, service):
        def flatten(pair) -> Event:
            return Event("+".join(side.id if side else "" for side in pair))

        right = topology.source(self.name, value=Event).filter(lambda event: event.id, name=f"{self.name}-real")
        left = stream.map(_typed, name=f"{self.name}-left")
        pairs = left.outer_join(right, within=self.within / 1000, grace=self.grace / 1000, name=self.name)
        self._sink(pairs.map(flatten, name=f"{self.name}-flatten"), f"{self.name}-pairs", service)
        return stream

    def run(self, turn, item):
        self._arrive(turn, item, 0)
        return [item]

    def meet(self, turn, item):
        self._arrive(turn, item, 1)

    def fire(self, turn, time):
        rows = turn.state.get(self.name, {})
        for (side, id, at), owed in rows.items():
            if owed and at + self.within + self.grace < time:
                turn.announce(f"{self.name}-pairs", f"+{id}" if side else f"{id}+", 0, at)
                turn.state[self.name] = turn.state[self.name] | {(side, id, at): False}

    def unordered(self):
        return [f"{self.name}-pairs"]

    def _arrive(self, turn, item, side):
        rows, oldest = turn.state.get(self.name, {}), item.stamp - 2 * self.within - self.grace
        others = [row for row in rows if row[0] != side and row[2] >= oldest]
        partners = [row for row in others if abs(row[2] - item.timestamp) <= self.within]
        for _, id, _ in partners:
            turn.write(f"{self.name}-pairs", item._replace(id=f"{id}+{item.id}" if side else f"{item.id}+{id}", sum=0))
        turn.state[self.name] = rows | dict.fromkeys(partners, False) | {(side, item.id, item.timestamp): not partners}
