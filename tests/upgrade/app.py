"""A program written against the release, which stores something of every kind. Only ever add to it.

A value names the `outage` that holds it up, or the `bug` that rejects it. A file of that name ends either.
Every result goes to one topic, as [what it is, the value, its id, its headers].
"""

import asyncio
import os
from dataclasses import dataclass
from operator import add
from pathlib import Path

import asyncstreams
from asyncstreams import Context, Hopping, Reject, Retry, Session, Sliding, Store, Topology, Tumbling
from tests.upgrade.release import EXPECTED_HOME

GROUP, MENDED = "TEST_GROUP", "TEST_MENDED"
SOURCES = ("customers", "rates", "orders", "invoices", "payments", "refunds", "hooks", "alarms", "mails")
GRACE = 70  # Longer than the input that is sent at once, so no way of interleaving it makes a record late.

if expected := os.environ.get(EXPECTED_HOME):
    assert Path(asyncstreams.__file__).parents[1] == Path(expected), f"This process imported {asyncstreams.__file__}"


@dataclass
class Event:
    amount: int
    outage: str = ""
    bug: str = ""
    behind_key_by: bool = False  # Where the outage or the bug strikes.


@dataclass
class Account:
    spent: int
    amounts: list[int]
    by_size: dict[str, float]


accounts = Store("accounts", Account)
last_amounts = Store("last-amounts", int, ttl=30)


def book(record, ctx: Context[list]) -> None:
    amount = record.value.amount
    account = ctx.state(accounts).get(Account(0, [], {}))
    account.spent += amount
    account.amounts.append(amount)
    size = "large" if amount > 50 else "small"
    account.by_size[size] = account.by_size.get(size, 0) + amount / 8
    ctx.emit([account, ctx.state(last_amounts).get()])
    ctx.state(accounts).set(account)
    ctx.state(last_amounts).set(amount)
    ctx.schedule(f"review {amount}", after=100)


def review(timer, ctx: Context[list]) -> None:
    ctx.emit([timer.name, timer.due, ctx.state(accounts).get().spent])


def set_alarm(record, ctx: Context[str]) -> None:
    ctx.schedule(record.value.outage or "at once", at=record.timestamp, clock="wall")


def amount_of(event: Event) -> int:
    return event.amount


def halves(event: Event) -> list[int]:
    return [event.amount // 2, event.amount - event.amount // 2]


def card_of(record) -> str:
    return f"card of {record.key}"


class Shop:
    def __init__(self, group, mended):
        self._group = group
        self._mended = Path(mended)
        self.topology = Topology(group, dead_letter=self.topic("dead"), buffer_records=400)
        self.stored = {"accounts": accounts, "last amounts": last_amounts}  # What `get` can be asked for.
        for name, stream in (self._orders() | self._others()).items():
            self._report(name, stream)

    def topic(self, name):
        return f"{self._group}-{name}"

    def _source(self, name, value=Event, **options):
        return self.topology.source(self.topic(name), value=value, **options)

    def _report(self, name, stream):
        def describe(record):
            return [name, record.value, record.id, record.header("trace")]

        stream.records().map(describe, name=f"report-{name}").sink(self.topic("results"))

    def _orders(self):
        orders = self._source("orders").map(self.serve, name="serve-order")
        amounts = orders.map(amount_of)
        by_card = self._by_card(orders, "orders")
        customers = self.topology.table(self.topic("customers"), value=str)
        rates = self.topology.global_table(self.topic("rates"), value=int)
        counts = orders.count(name="counts")
        tumbling = by_card.window(Tumbling(120, grace=GRACE)).aggregate(int, add, name="tumbling")
        sessions = amounts.window(Session(45)).aggregate(int, add, merge=add, name="sessions")
        self.stored |= {"counts": counts, "customers": customers, "sessions": sessions}
        return {
            "accounts": orders.process(book, stores=[accounts, last_amounts], on_timer=review, name="book"),
            "counts": counts.changes(),
            "halves": orders.flat_map(halves, name="halves"),
            "customers": amounts.join(customers).left_join(rates, on=lambda pair: pair[1]),
            "hopping": amounts.window(Hopping(120, 60, grace=5)).reduce(add, name="hopping").final(),
            "sliding": amounts.window(Sliding(20)).aggregate(int, add, name="sliding").final(),
            "sessions": sessions.final(),
            "cards": by_card.reduce(add, name="cards").changes(),
            "tumbling": tumbling.final(),
        }

    def _others(self):
        invoices, payments = self._source("invoices", int), self._source("payments", int)
        refunds = self._by_card(self._source("refunds").map(self.serve, name="serve-refund"), "refunds")
        hooks = self._source("hooks", overflow="park").map(self.deliver, retry=Retry(None, max_delay=0.2))
        return {
            "paid": invoices.outer_join(payments, within=90, grace=GRACE, name="paid"),
            "refunds": refunds.reduce(add, name="refunded").changes(),
            "hooks": hooks,
            "alarms": self._source("alarms").process(set_alarm, on_timer=self.ring, name="alarms"),
            "mails": self._source("mails").map(self.serve, name="serve-mail").map(amount_of),
        }

    def _by_card(self, events, name):
        def with_key(record) -> tuple[str, Event]:
            return card_of(record), record.value

        keyed = events.records().map(with_key).key_by(lambda pair: pair[0], key=str, name=f"{name}-by-card")
        return keyed.map(self.charge, name=f"charge-{name}")

    def _lasts(self, trouble):
        return bool(trouble) and not (self._mended / trouble).exists()

    async def _outlast(self, outage):
        while self._lasts(outage):
            await asyncio.sleep(0.05)

    async def _suffer(self, event):
        if self._lasts(event.bug):
            raise Reject(event.bug)
        await self._outlast(event.outage)

    async def serve(self, event: Event) -> Event:
        if not event.behind_key_by:
            await self._suffer(event)
        return event

    async def charge(self, pair: tuple[str, Event]) -> int:
        _, event = pair
        await self._suffer(event)
        return event.amount

    async def deliver(self, hook: Event) -> int:
        if self._lasts(hook.outage):
            raise ConnectionError(hook.outage)
        return hook.amount

    async def ring(self, timer, ctx: Context[str]) -> None:
        await self._outlast("" if timer.name == "at once" else timer.name)
        ctx.emit(timer.name)


def topology():
    return Shop(os.environ[GROUP], os.environ[MENDED]).topology
