"""Revenue by country and local day, from Debezium's change events for a shop's orders and customers.

It follows refunds, deleted orders and customers who move. Any worker serves it over HTTP, and it is kept in PostgreSQL.

    export DATABASE_URL=postgresql://localhost/reports ASYNCSTREAMS_QUERY_TOKEN=$(openssl rand -hex 16)
    uvicorn --app-dir docs/examples revenue:api --port 8001 &
    uvicorn --app-dir docs/examples revenue:api --port 8002 &
    curl localhost:8001/revenue/JP/2025-03-02

The events are those of the JSON converter with `schemas.enable=false`.
"""

import asyncio
import os
import signal
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from datetime import date, datetime
from typing import Generic, NamedTuple, TypeVar
from zoneinfo import ZoneInfo

from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse

from asyncstreams import Breaker, NotLocal, Retry, Topology
from asyncstreams.postgres import Database

# Run this once, before the app.
SCHEMA = "CREATE TABLE revenue (country text, day date, orders bigint, cents bigint, PRIMARY KEY (country, day))"
SERVER = os.environ.get("DEBEZIUM_TOPIC_PREFIX", "shop")
ZONES = {"DE": ZoneInfo("Europe/Berlin"), "JP": ZoneInfo("Asia/Tokyo"), "US": ZoneInfo("America/New_York")}
ELSEWHERE = ZoneInfo("UTC")

Row = TypeVar("Row")


@dataclass
class Id:
    id: int


@dataclass
class Event(Generic[Row]):
    """The one field of Debezium's envelope that is needed. A deletion has None there, and a tombstone follows it."""

    after: Row | None


@dataclass
class Order:
    customer_id: int | None
    cents: int
    status: str
    placed_at: datetime  # A timestamptz column.


@dataclass
class Customer:
    country: str


class Day(NamedTuple):
    country: str
    day: date


@dataclass
class Total:
    orders: int = 0
    cents: int = 0


def unwrap(event: Event[Row] | None) -> Row | None:
    return None if event is None else event.after


def customer_of(order: Order) -> Id | None:
    return None if order.customer_id is None else Id(order.customer_id)


def day_of(sale: tuple[Order, Customer]) -> Day:
    order, customer = sale
    return Day(customer.country, order.placed_at.astimezone(ZONES.get(customer.country, ELSEWHERE)).date())


def add(total: Total, sale: tuple[Order, Customer]) -> Total:
    return Total(total.orders + 1, total.cents + sale[0].cents)


def subtract(total: Total, sale: tuple[Order, Customer]) -> Total:
    return Total(total.orders - 1, total.cents - sale[0].cents)


reports = Database(os.environ["DATABASE_URL"])
topology = Topology("revenue", resources=[reports])

order_events = topology.source(f"{SERVER}.public.orders", key=Id, value=Event[Order] | None)
customer_events = topology.source(f"{SERVER}.public.customers", key=Id, value=Event[Customer] | None)
orders = order_events.map(unwrap).to_table(name="orders", value=Order)
customers = customer_events.map(unwrap).to_table(name="customers", value=Customer)

paid = orders.filter(lambda order: order.status == "paid", name="paid")
sales = paid.join(customers, on=customer_of, name="sales")
# A day is a group and not a window, because an old order can still change, and must then leave its day.
revenue = sales.group_by(day_of, name="days").aggregate(Total, add, subtract, name="revenue")

store = reports.upsert("revenue", key=("country", "day"))
revenue.changes().records().map_batch(store, size=500, timeout=60, retry=Retry(None), breaker=Breaker(5))


@asynccontextmanager
async def lifespan(api: FastAPI) -> AsyncIterator[dict[str, object]]:
    async with topology.running() as streams:
        try:
            yield {"streams": streams}
        except asyncio.CancelledError:
            # The worker has failed. uvicorn would log that and go on serving, so ask it to stop.
            signal.raise_signal(signal.SIGTERM)
            raise


api = FastAPI(lifespan=lifespan)


@api.get("/revenue/{country}/{day}")
async def one_day(request: Request, country: str, day: date) -> Total:
    return await request.state.streams.get(revenue, Day(country, day), remote=True) or Total()


@api.get("/revenue/{country}")
async def every_day(request: Request, country: str) -> dict[date, Total]:
    found = request.state.streams.scan(revenue, prefix=(country,), remote=True)
    return dict(sorted([(key.day, total) async for key, total in found]))


@api.exception_handler(NotLocal)
async def unavailable(request: Request, error: NotLocal) -> JSONResponse:
    return JSONResponse({"detail": "No worker can answer for that yet."}, 503, {"Retry-After": "1"})
