"""Maps, `distinct`, calendar windows and withdrawn sessions. One seed in three has them in place of simpler steps."""

from dataclasses import dataclass, fields
from datetime import UTC, datetime, timedelta
from random import Random
from zoneinfo import ZoneInfo

from asyncstreams import Calendar, MapStore
from tests.simulation.model import DAWN, DUSK, Event
from tests.simulation.steps import PATIENT, Checksum, Reduce, Step, roll
from tests.simulation.timed_steps import Sessions, Windows
from tests.support.checkers import fold

_ZONE = "Asia/Kathmandu"
_DAY = 86_400_000


class Entries(Checksum):
    """Sets one entry of a map and deletes another, and passes on a checksum of all that the map then says."""

    def __post_init__(self):
        self.store = MapStore(self.name, int, int, ttl=self.ttl and self.ttl / 1000)

    def build(self, stream, topology, service):
        def update(record, ctx):
            event, entries = record.value, ctx.state(self.store)
            service.identify(self.name, event.id, ctx.id)
            written, deleted = self._plan(event.id)
            entries.set(written, fold(entries.get(written, 0), event))
            entries.delete(deleted)
            ctx.emit(Event(event.id, fold(len(entries), entries.items())))

        async def update_and_wait(record, ctx):
            update(record, ctx)
            await service.call(self.name, record.value.id, None)

        handler = update_and_wait if self.waits else update
        return stream.process(handler, stores=[self.store], name=self.name, retry=PATIENT)

    def run(self, turn, item):
        """Behind a `key_by`, stamps can go back. An entry that has expired for one record may be there for the next."""
        turn.calls.append((self.name, item))
        values, stamps = turn.state.pop(self.name, ({}, {}))
        seen = {key: value for key, value in values.items() if not self.ttl or stamps[key] + self.ttl > item.stamp}
        written, deleted = self._plan(item.id)
        seen[written] = fold(seen.get(written, 0), Event(item.id, item.sum))
        seen.pop(deleted, None)
        if values := {key: value for key, value in (values | seen).items() if key != deleted}:
            turn.state[self.name] = (values, stamps | {written: item.stamp})
        return [item._replace(sum=fold(len(seen), sorted(seen.items())))]

    def _plan(self, id):
        return roll(self.name, id, 5), roll("delete", id, 10)


@dataclass
class Distinct(Step):
    within: int = 50

    def build(self, stream, topology, service):
        return stream.distinct(lambda event: roll(self.name, event.id, 4), within=self.within / 1000, name=self.name)

    def run(self, turn, item):
        member, seen = roll(self.name, item.id, 4), turn.state.get(self.name, ())
        turn.state[self.name] = (*seen, (member, item.stamp))
        return [] if any(other == member and abs(at - item.stamp) < self.within for other, at in seen) else [item]


class WithChanges(Windows):
    """Also writes each change of its windows, named by all that it says."""

    def build(self, stream, topology, service):
        def flatten(record) -> Event:
            start, end = (round(moment.timestamp() * 1000) for moment in (record.value.start, record.value.end))
            return Event(f"{record.key}@{record.offset}:{start}-{end}-{record.value.value}")

        onward = super().build(stream, topology, service)
        changes = self.table.changes(withdraw=isinstance(self, Sessions))
        changes.records().map(flatten, name=f"{self.name}-change").sink(f"{self.name}-changes", value=Event)
        return onward

    def run(self, turn, item):
        before = turn.state.get(self.name, {})
        items = super().run(turn, item)
        after = turn.state[self.name]
        changes = [(span, None) for span in sorted(before) if span not in after]
        changes += [(span, total) for span, total in after.items() if before.get(span) != total]
        for (end, start), total in changes:
            id = f"{item.key}@{item.offset}:{start}-{end}-{total}"
            turn.write(f"{self.name}-changes", item._replace(id=id, sum=0))
        return items


class WithdrawnSessions(WithChanges, Sessions):
    pass


class Days(WithChanges):
    """A local day ends in the middle of the input. The next one is still open when the run ends."""

    def shape(self):
        start = datetime.fromtimestamp(0, UTC) + timedelta(milliseconds=self._turn())
        return Calendar("day", zone=_ZONE, start=start.astimezone(ZoneInfo(_ZONE)).time(), grace=self.grace / 1000)

    def _turn(self):
        return DAWN + 1000 + self.size

    def _add(self, totals, item):
        start = self._turn() - _DAY * (item.timestamp < self._turn())
        if item.stamp >= start + _DAY + self.grace:
            return False
        totals[start + _DAY, start] = fold(totals.get((start + _DAY, start), 0), item.id)
        return True

    def _results(self, totals):
        return [(span, total) for span, total in totals.items() if span[0] <= DUSK]

    def _last_instant(self, end):
        return end - 1


def substitute(scenario, seed):
    random = Random(f"kept {seed}")
    if seed % 3 == 2:
        scenario.stages = [[_stand_in(step, scenario, random) for step in stage] for stage in scenario.stages]


def _stand_in(step, scenario, random):
    kind = type(step)
    if kind is Reduce and not scenario.supersede:
        return Distinct(step.name, random.choice((10, 70, 500)))
    other = {Checksum: Entries, Sessions: WithdrawnSessions, Windows: Days}.get(kind)
    if other is None or (other is Days and step.onward):  # A day that stays open would hold the next stage back.
        return step
    return other(*(getattr(step, field.name) for field in fields(step)))
