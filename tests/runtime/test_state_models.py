"""The disk, the cache and the timer index, each against a dictionary."""

import asyncio
from random import Random

import pytest

from asyncstreams._api.durations import MAX_TIME, MIN_TIME
from asyncstreams._codecs import Pending
from asyncstreams._formats import rows
from asyncstreams._formats.rows import EVENT, NO_CLOCK, WALL
from asyncstreams._state import timer_index
from asyncstreams._state.cache import StateCache
from asyncstreams._state.global_store import GlobalStore
from asyncstreams._state.keyed import COLD, StoreInfo
from asyncstreams._state.local import LocalState
from asyncstreams._state.sqlite import Bookmark, Corrupt, SqliteStore
from asyncstreams._state.timer_index import TimerIndex
from asyncstreams._testing.repeatable import inline

SHELF = StoreInfo("s", "s.changelog", 0)
KEYS = [b"", b"\0", b"\xff", b"a,b", b"a b", *(b"key%d" % number for number in range(35))]
SLOTS = [SHELF.slot(sub) for sub in (b"", b"\0", b"x")]


@pytest.fixture
def disk(tmp_path):
    disk = SqliteStore(tmp_path / "state.sqlite")
    disk.open()
    yield disk
    disk.close()


def some_row(random, earliest=-50):
    if random.random() < 0.3:
        return None
    clock = random.choice((NO_CLOCK, EVENT, EVENT, WALL))
    return random.randbytes(random.choice((0, 3, 200))), clock, earliest + random.randrange(100) if clock else 0


def apply(model, changes):
    for place, row in changes.items():
        model.pop(place, None) if row is None else model.update({place: row})


@pytest.mark.parametrize("seed", range(3))
def test_the_disk_holds_what_was_written(disk, seed):
    random, model, slots = Random(seed), {}, [*SLOTS, COLD + b"cold"]
    for position in range(60):
        places = [(random.choice(KEYS), random.choice(slots)) for _ in range(random.choice((0, 1, 3, 70)))]
        disk.write(changes := {place: some_row(random) for place in places}, {"t": Bookmark("token", position, 1)})
        apply(model, changes)
        if random.random() < 0.1:
            disk.close()
            assert disk.open() == {"t": Bookmark("token", position, 1)}
        keys = random.sample(KEYS, random.randrange(9))
        warm = [(key, slot, row) for (key, slot), row in model.items() if key in keys and slot in SLOTS]
        assert sorted(disk.load(keys)) == sorted(warm)
        assert sorted(disk.pick(places)) == sorted((*place, model[place]) for place in set(places) & set(model))
        dues = sorted({(row[2], key) for (key, _), row in model.items() if row[1] == EVENT})
        start = (random.randrange(-60, 60), random.choice(KEYS))
        assert disk.dues(EVENT, start, 7) == [pair for pair in dues if pair >= start][:7]
        assert (disk.count(WALL), disk.is_empty()) == (sum(row[1] == WALL for row in model.values()), not model)


def test_the_disk_takes_more_rows_than_one_statement_does(disk):
    changes = {(b"%d" % number, SLOTS[0]): (b"v", NO_CLOCK, 0) for number in range(9000)}
    disk.write(changes, {})
    assert len(disk.load([key for key, _ in changes])) == 9000
    disk.write(dict.fromkeys(changes), {})
    assert disk.is_empty()


def test_a_damaged_file_is_reported_and_removed(disk):
    disk.close()
    disk.path.write_bytes(b"damage" * 1000)
    with pytest.raises(Corrupt, match="damaged"):
        disk.open()
    assert disk.open() == {}


class Store:
    """A `LocalState` used as a task uses it, beside a model of its rows and a model of its changelog."""

    def __init__(self, disk):
        self.model, self.changelog, self.time = {}, {}, 0
        self.busy = {}
        self._disk = disk
        self._sealed = False
        self.restart()

    def restart(self):
        self.state = StateCache([SHELF], empty=self._disk.is_empty())
        self.state.budget = 4096
        self.local = LocalState(self.state, self._disk, inline)
        self.model, self._sealed = {(key, slot): row for key, slot, row in self._disk.load(KEYS)}, False
        self.changelog = dict(self.model)

    def use(self, busy):
        for found in self.busy.values():
            found.users = 0
        self.busy = busy
        for found in busy.values():
            found.users = 1

    async def find(self, key):
        if self.state.find(key) is None:
            await self.local.load([key])
        found = self.state.keys[key]
        assert found.rows == {slot: row for (other, slot), row in self.model.items() if other == key}
        return found

    async def write(self, key, changes, fails=False):
        found = await self.find(key)
        undo = [(SHELF, slot, found.put(SHELF, slot, row)) for slot, row in changes.items()]
        if fails:
            found.roll_back(undo, 0)
        else:
            self.state.commit(found, undo)
            apply(self.model, {(key, slot): row for slot, row in changes.items()})
        self.state.note_dues(found)

    async def step_commit(self):
        """Seals, or saves what was sealed, so that other things happen between the two."""
        if self._sealed:
            await self.local.save({SHELF.topic: Bookmark("token", 0, 0)})
            assert {(key, slot): row for key, slot, row in self._disk.load(KEYS)} == self.changelog
        else:
            for place, value, _, _ in self.state.seal(0).get(SHELF.topic, []):
                key, sub = rows.decode_key(place)
                apply(self.changelog, {(key, SHELF.slot(sub)): value and rows.decode_row(value)})
            assert self.changelog == self.model
        self._sealed = not self._sealed

    async def pass_time(self, span):
        """Deletes the rows that the timer index says are due, which must be all that are."""
        self.time += span
        timers = self.state.timers
        while timers.earliest <= self.time:
            if entry := timers.peek(self.time):
                found = await self.find(entry[1])
                timers.pop()
                found.noted_due = MAX_TIME
                while slot := found.next_due(EVENT, self.time):
                    assert found.rows[slot][2] <= self.time
                    await self.write(entry[1], {slot: None})
                self.state.note_dues(found)
            elif timers.needs_page(self.time):
                await self.local.turn_page(EVENT)
        assert timers.earliest <= min((row[2] for row in self.model.values() if row[1] == EVENT), default=MAX_TIME)


@pytest.mark.parametrize("seed", range(8))
async def test_the_cache_loses_no_write_and_no_due_row(disk, seed, monkeypatch):
    monkeypatch.setattr(timer_index, "PAGE", (1, 2, 5, 1000)[seed % 4])
    random, store, smallest = Random(seed), Store(disk), len(KEYS)
    for step in range(800):
        choice, key = random.random(), random.choice(KEYS)
        if choice < 0.7:
            changes = {random.choice(SLOTS): some_row(random, store.time) for _ in range(random.randint(1, 2))}
            await store.write(key, changes, fails=choice < 0.1)
        elif choice < 0.75:
            store.use({key: await store.find(key)})
        elif choice < 0.9:
            await store.step_commit()
        elif choice < 0.995:
            await store.pass_time(random.randrange(12))
        else:
            store.use({})
            store.restart()
        assert all(store.state.keys[key] is store.busy[key] for key in store.busy)
        assert store.state.size == sum(found.counted for found in store.state.keys.values())
        smallest = min(smallest, len(store.state.keys)) if step > 400 else smallest
    assert smallest < 15


@pytest.mark.parametrize("seed", range(10))
def test_the_agenda_lists_every_key_in_time_in_bounded_memory(seed, monkeypatch):
    monkeypatch.setattr(timer_index, "PAGE", 3)
    random, timers, dues, time = Random(seed), TimerIndex(complete=True), {}, 0

    def set_some():
        for key in random.sample(KEYS, random.randrange(6)):
            dues[key] = time + random.randrange(1, 200)
            timers.note(key, dues[key])

    for time in range(0, 1000, 5):
        set_some()
        while timers.earliest <= time:
            if entry := timers.peek(time):
                timers.pop()
                if dues.get(key := entry[1], MIN_TIME) <= time:
                    dues.pop(key, None)
                else:
                    timers.note(key, dues[key])
            elif timers.needs_page(time):
                start = timers.begin_page()
                page = sorted(pair for pair in zip(dues.values(), dues, strict=True) if pair >= start)
                set_some()  # While the page is on its way.
                timers.end_page(page[:3], page[3] if len(page) > 3 else None)
        assert time < timers.earliest <= min(dues.values(), default=MAX_TIME)
        assert len(timers.soonest(MAX_TIME, 1000)) <= 12


async def test_global_lookups_do_not_push_out_each_others_values(disk):
    table = GlobalStore("t", disk, inline, budget=0)
    for key in KEYS:
        await table.update({key: key + b"!"})
    for key in KEYS[:10]:  # Each record's value is read, and none gets a slot to come back for it yet.
        with pytest.raises(Pending) as pending:
            table.get(key)
        await asyncio.ensure_future(pending.value.wait())
    assert [table.get(key) for key in KEYS[:10]] == [key + b"!" for key in KEYS[:10]]
