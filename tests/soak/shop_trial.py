"""Feeds the streams of `shop.py` beside the storm's own, and judges them."""

import asyncio
import json
import time
from collections import Counter, defaultdict
from functools import cached_property
from pathlib import Path
from random import Random

import asyncpg
import msgspec

from tests.chaos.app import GROUP
from tests.soak import model, shop
from tests.soak.app import LAST_CALL
from tests.soak.shop import ACCOUNTS, CATALOG, EVENTS, GRACE, REGIONS, STEP, Event
from tests.support.checkers import Broken, History, SerialResults

SHARE = 5  # There is an event for so many of the storm's records.
KINDS = ["order"] * 3 + ["payment"] * 3 + ["offer"] * 2 + ["move"] * 2 + ["leave"]
REGION_NAMES = [f"region-{number}" for number in range(20)]
COUNTRIES = ["AR", "DE", "JP", "KE", "NO", None]
_CHUNK = GRACE // STEP // 2  # Events are acknowledged so many at a time, so that none is late.


class ShopTrial:
    def __init__(self, options, kafka, database, journal, say):
        self._options = options
        self._kafka = kafka
        self._database = database
        self._journal = journal
        self._say = say
        self._random = Random(options.seed)
        self._start = int(time.time() - 86_400) * 1000
        self._events = []
        self._countries = dict.fromkeys(REGION_NAMES)

    def prepare(self):
        self._sql(lambda connection: connection.execute(shop.SCHEMA))
        for topic in (EVENTS, REGIONS):
            self._kafka.create(topic, self._options.partitions)
        self._kafka.create(CATALOG)
        self._kafka.send(CATALOG, model.CATALOG.items())

    def feed(self, records):
        """Keeps up with the storm, which has sent so many."""
        while ids := range(len(self._events), records // SHARE)[:_CHUNK]:
            events = [self._invent(id) for id in ids]
            self._send(events)
            self._events += events
            changes = [(event.region, self._random.choice(COUNTRIES)) for event in events if event.id % 10 == 0]
            self._kafka.send(REGIONS, changes)
            self._countries.update(changes)

    def end(self):
        """Moves event time past every span."""
        at = self._events[-1].at + 600_000
        self._send([Event(-1, at, account, "tick", 0, 0, "") for account in range(ACCOUNTS)])

    def has_drained(self):
        if not (self._kafka.has_finished(GROUP, EVENTS) and self._kafka.has_finished(GROUP, REGIONS)):
            return False
        if any(_count(self._read(topic)) < _count(expected) for topic, expected in self._streams.items()):
            return False
        return all(model.last_rows(self._read(name)) == self._tables[name] for name in ("placed", "revenue"))

    def ask_for_tables(self):
        Path(f"{self._journal}-{LAST_CALL}").touch()

    def has_tables(self):
        return Path(f"{self._journal}-tables").exists()

    def checks(self):
        """By name. Each raises `Broken`."""
        streams = {f"topic {topic}": lambda topic=topic: self._judge_stream(topic) for topic in self._streams}
        return streams | {
            "foreign-key join": self._judge_placed,
            "regrouping": lambda: self._same("totals", self._tables["revenue"], model.last_rows(self._read("revenue"))),
            "Database.once": self._judge_entries,
            "Database.upsert": self._judge_upserts,
            "queries under faults": self._judge_answers,
            "scans at the end": self._judge_scans,
        }

    @cached_property
    def _streams(self):
        return model.streams(self._events)

    @cached_property
    def _tables(self):
        return model.tables(self._events, self._countries)

    def _invent(self, id):
        random = self._random
        return Event(
            id,
            at=self._start + id * STEP,
            account=random.randrange(ACCOUNTS),
            kind=random.choice(KINDS),
            item=random.randrange(12),
            cents=random.randrange(1, 10_000),
            region=random.choice(REGION_NAMES),
        )

    def _send(self, events):
        self._kafka.send(EVENTS, ((str(event.account), msgspec.json.encode(event)) for event in events))

    def _read(self, topic):
        found = defaultdict(list)
        for message in self._kafka.scan(topic):
            found[message.key().decode()].append(json.loads(message.value() or "null"))
        return found

    def _same(self, what, expected, found, count=len):
        if not expected:
            raise Broken(f"The input gives no {what} to compare")
        History().check(SerialResults(expected, found))
        self._say(f"{count(expected):,} {what} are exact.")

    def _judge_stream(self, topic):
        expected, found = self._streams[topic], self._read(topic)
        if topic == "paid":
            found = {till: sorted(pairs, key=str) for till, pairs in found.items()}
        self._same("outputs", expected, found, _count)

    def _judge_placed(self):
        """Which pairs come on the way depends on timing. But each has a row that its account has had, in order."""
        found = self._read("placed")
        for account, pairs in found.items():
            rows, place = self._streams["residents"].get(account, []), 0
            for row, _ in filter(None, pairs):
                if row not in rows[place:]:
                    raise Broken(f"Account {account} was paired with {row}, which is not its row {place} or later")
                place = rows.index(row, place)
        self._same("last pairs", self._tables["placed"], model.last_rows(found))

    def _judge_entries(self):
        rows = self._sql(lambda connection: connection.fetch("SELECT id, cents FROM entries"))
        expected = Counter((event.id, event.cents) for event in self._events if event.kind == "order")
        self._same("entries", expected, Counter(map(tuple, rows)))

    def _judge_upserts(self):
        rows = self._sql(lambda connection: connection.fetch("SELECT account, region, cents FROM residents"))
        found = {account: {"region": region, "cents": cents} for account, region, cents in rows}
        self._same("rows", self._tables["residents"], found)

    def _judge_answers(self):
        """An answer is a balance that the account has had. Late in the run, none lacks an account that began early."""
        history = model.by_account(self._events, model.balances)
        early = model.by_account(self._events[: len(self._events) // 10], model.balances).keys()
        answers = self._rows("answers")
        for number, (kind, rows) in enumerate(answers):
            known = {account: cents for account, cents in rows if cents is not None}
            asked = dict(rows).keys()
            if len(asked) < len(rows):
                raise Broken(f"Answer {number} repeats an account")
            if wrong := [row for row in known.items() if row[1] not in history.get(row[0], ())]:
                raise Broken(f"Answer {number} has balances that never were: {wrong[:5]}")
            missing = (early if kind == "scan" else early & asked) - known.keys()
            if missing and number > len(answers) / 2:
                raise Broken(f"Answer {number} lacks the accounts {sorted(missing)[:5]}")
        kinds = Counter(kind for kind, _ in answers)
        if len(kinds) < 2:
            raise Broken(f"The only queries that were answered are {dict(kinds)}")
        self._say(f"{kinds['get']:,} gets and {kinds['scan']:,} scans gave true balances.")

    def _judge_scans(self):
        (scans,) = self._rows("tables")[0]
        for name, expected in self._tables.items():
            if len(scans[name]) != len(dict(scans[name])):
                raise Broken(f"The scan of {name} repeats a key")
            self._same(f"rows of {name}", expected, dict(scans[name]))

    def _rows(self, subject):
        return [json.loads(line) for line in Path(f"{self._journal}-{subject}").read_text().splitlines()]

    def _sql(self, use):
        async def connected():
            connection = await asyncpg.connect(self._database)
            try:
                return await use(connection)
            finally:
                await connection.close()

        return asyncio.run(connected())


def _count(outputs):
    return sum(map(len, outputs.values()))
