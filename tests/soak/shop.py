"""The streams that the soak adds to the chaos run's app: joins, tables, timers, expiry and PostgreSQL.

Events are 10 ms apart, and every span ends on a 5, so no result depends on which side of a bound is included. There are
few accounts and regions, and all else expires, so the state stops growing.
"""

import asyncio
from datetime import datetime

from msgspec import Struct

from asyncstreams import Context, MapStore, Record, Retry, Session, Stream, Table, Timer, Topology, Windowed
from asyncstreams.postgres import Database

EVENTS, REGIONS, CATALOG = "events", "regions", "catalog"
ACCOUNTS, TILLS = 200, 40
STEP = 10  # Milliseconds, as are the spans below.
OFFER_TTL, BASKET_TTL, QUIET, SEEN_WITHIN, VISIT_GAP, PAID_WITHIN = 8005, 12_005, 4005, 20_005, 3005, 505
GRACE = 10_000
SCHEMA = """
    CREATE TABLE entries (id integer, cents integer);
    CREATE TABLE residents (account text PRIMARY KEY, region text, cents bigint);
"""


class Event(Struct, array_like=True):
    id: int
    at: int
    account: int
    kind: str  # A "tick" only moves event time.
    item: int
    cents: int
    region: str


class Resident(Struct):
    region: str
    cents: int


baskets = MapStore("baskets", int, int, ttl=BASKET_TTL / 1000)


def milliseconds(instant: datetime) -> int:
    return round(instant.timestamp() * 1000)


def of_kind(events: Stream, *kinds: str) -> Stream:
    return events.filter(lambda event: event.kind in kinds, name=f"only-{'-'.join(kinds)}")


def id_of(event: Event) -> int:
    return event.id


def till_of(event: Event) -> str:
    return str(event.account % TILLS)


def fill_basket(record: Record[str, Event], ctx: Context[tuple[str, int]]) -> None:
    basket = ctx.state(baskets)
    basket.set(record.value.item, record.value.id)
    ctx.schedule("quiet", after=QUIET / 1000)
    ctx.emit(("basket", sum(id for _, id in basket.items())))


def report_quiet(timer: Timer[str], ctx: Context[tuple[str, int]]) -> None:
    ctx.emit(("quiet", milliseconds(timer.due)))


async def describe(events: list[Event]) -> list[tuple[int, str]]:
    await asyncio.sleep(0.01)
    return [(event.id, str(event.item)) for event in events]


def visit_of(window: Windowed[int]) -> tuple[int, int, int]:
    return milliseconds(window.start), milliseconds(window.end), window.value


def add_event_time(events: Stream, topology: Topology) -> None:
    filled = events.process(fill_basket, stores=[baskets], on_timer=report_quiet, name="fill-basket")
    filled.sink("baskets")
    events.window(Session(VISIT_GAP / 1000)).count(name="visits").final().map(visit_of).sink("visits")
    fresh = events.distinct(lambda event: event.item, within=SEEN_WITHIN / 1000, name="fresh")
    catalog = topology.global_table(CATALOG, value=str)
    named = fresh.map_batch(describe, size=5).left_join(catalog, on=lambda row: row[1])
    named.map(lambda pair: (pair[0][0], pair[1])).sink("fresh")


def add_joins(events: Stream, orders: Stream) -> None:
    offers = of_kind(events, "offer").map(id_of).to_table(name="offers", ttl=OFFER_TTL / 1000)
    offers.changes().sink("offers")
    orders.map(id_of).left_join(offers).sink("offered")
    billed = orders.key_by(till_of, name="orders-by-till").map(id_of)
    payments = of_kind(events, "payment").key_by(till_of, name="payments-by-till").map(id_of)
    billed.left_join(payments, within=PAID_WITHIN / 1000, grace=GRACE / 1000, name="paid").sink("paid")


def home_of(event: Event) -> str | None:
    return event.region if event.kind == "move" else None


def resident_of(pair: tuple[str, int]) -> Resident:
    return Resident(*pair)


def add_tables(events: Stream, orders: Stream, topology: Topology) -> dict[str, Table]:
    balances = orders.aggregate(int, lambda total, order: total + order.cents, name="balances")
    homes = of_kind(events, "move", "leave").map(home_of).to_table(name="homes")
    housed = homes.join(balances, name="housed").filter(lambda pair: pair[1] % 7 != 0, name="eligible")
    residents = housed.map(resident_of, name="residents")
    countries = topology.table(REGIONS, value=str)
    placed = residents.join(countries, on=lambda resident: resident.region, name="placed")
    revenue = placed.group_by(lambda pair: pair[1], name="by-country", key=str).aggregate(
        int, lambda total, pair: total + pair[0].cents, lambda total, pair: total - pair[0].cents, name="revenue"
    )
    tables = {"residents": residents, "placed": placed, "revenue": revenue}
    for name, table in tables.items():
        table.changes().sink(name)
    return tables | {"balances": balances}


async def enter(connection, orders: list[Event]) -> None:
    await connection.executemany("INSERT INTO entries VALUES ($1, $2)", [(order.id, order.cents) for order in orders])


def add_writes(orders: Stream, residents: Table, database: Database) -> None:
    options = {"size": 20, "wait": 0.2, "timeout": 60, "retry": Retry(10)}
    orders.records().map_batch(database.once(enter, name="enter"), **options)
    residents.changes().records().map_batch(database.upsert("residents", key="account"), **options)


def add_streams(topology: Topology, database: Database) -> dict[str, Table]:
    """Returns the tables that the workers ask each other about."""
    source = topology.source(EVENTS, value=Event, timestamp=lambda event: event.at)
    events = source.filter(lambda event: event.kind != "tick", name="no-ticks")
    orders = of_kind(events, "order")
    add_event_time(events, topology)
    add_joins(events, orders)
    tables = add_tables(events, orders, topology)
    add_writes(orders, tables["residents"], database)
    return tables
