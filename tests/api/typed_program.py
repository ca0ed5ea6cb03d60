"""Checked by mypy and never run: types must flow from a source to every sink."""

from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Any, assert_type

from asyncstreams import (
    App,
    Calendar,
    Context,
    MapStore,
    Record,
    Store,
    Stream,
    Table,
    Topology,
    Tumbling,
    Windowed,
    resource,
)


@dataclass
class Order:
    amount: float


spent = Store("spent", float, upgrade=float)
lines = MapStore("lines", int, Order)


@resource
async def client() -> AsyncIterator[bytes]:
    yield b""


async def amount(order: Order) -> float:
    return order.amount


async def parts(order: Order) -> AsyncIterator[int]:
    yield 1


async def price(orders: list[Order]) -> list[float | Exception]:
    return []


async def save(orders: list[Order]) -> None:
    pass


async def watch(record: Record[str, Order], ctx: Context[str]) -> None:
    assert_type(ctx.state(spent).get(0.0), float)
    assert_type(ctx.state(spent).get(), float | None)
    assert_type(ctx.state(lines).get(1), Order | None)
    assert_type(ctx.state(lines).items(), list[tuple[int, Order]])
    ctx.state(lines).set("one", record.value)  # type: ignore[arg-type]
    assert_type(client.get(), bytes)
    assert_type(await ctx.checkpoint("amount", amount, record.value), float)
    assert_type(await ctx.checkpoint("sum", add, 1.0, order=record.value), float)
    await ctx.checkpoint("amount", amount, "no order")  # type: ignore[call-overload]
    ctx.emit(5)  # type: ignore[arg-type]


def add(total: float, order: Order) -> float:
    return total + order.amount


topology = Topology("typed")
orders = topology.source("orders", value=Order)
names = topology.table("names", value=str)
spend = orders.window(Tumbling(60)).aggregate(float, add, name="spend")

assert_type(topology.source("any"), Stream[str, Any])
assert_type(topology.source("nulls", key=int, value=Order | None), Stream[int, Order | None])
assert_type(orders.map(amount, timeout=5), Stream[str, float])
assert_type(orders.map(lambda order: str(order.amount)), Stream[str, str])
assert_type(orders.flat_map(parts), Stream[str, int])
assert_type(orders.map_batch(price), Stream[str, float])
assert_type(orders.map_batch(save), Stream[str, Order])
assert_type(orders.gather(lambda order: [order], amount), Stream[str, tuple[Order, list[float]]])
assert_type(orders.gather(lambda order: range(3), hex), Stream[str, tuple[Order, list[str]]])
assert_type(orders.records(), Stream[str, Record[str, Order]])
assert_type(orders.process(watch, stores=[spent]), Stream[str, str])
assert_type(orders.key_by(amount, name="amount"), Stream[float, Order])
assert_type(orders.count(name="n").changes(), Stream[str, int])
assert_type(spend.final(), Stream[str, Windowed[float]])
assert_type(spend.changes(), Stream[str, Windowed[float]])
assert_type(spend.changes(withdraw=True), Stream[str, Windowed[float | None]])
assert_type(orders.window(Calendar("day", zone="UTC")).count(name="daily").final(), Stream[str, Windowed[int]])
assert_type(orders.distinct(lambda order: order.amount, within=60, name="once"), Stream[str, Order])
assert_type(orders.process(watch, stores=[spent, lines]), Stream[str, str])
assert_type(orders.left_join(names), Stream[str, tuple[Order, str | None]])
latest = orders.to_table(name="latest")
assert_type(latest, Table[str, Order])
assert_type(topology.source("feed", value=Order | None).to_table(name="fed"), Table[str, Order])
assert_type(latest.map(lambda order: order.amount, name="amounts", value=float), Table[str, float])
assert_type(latest.filter(bool, name="kept").join(names, name="named"), Table[str, tuple[Order, str]])
assert_type(latest.join(names, on=str, name="referred"), Table[str, tuple[Order, str]])
assert_type(latest.left_join(names, on=lambda _: None, name="or-none"), Table[str, tuple[Order, str | None]])
assert_type(latest.outer_join(names, name="all"), Table[str, tuple[Order | None, str | None]])
by_size = latest.group_by(lambda order: round(order.amount) or None, name="sizes")
assert_type(by_size.count(name="sized"), Table[int, int])
assert_type(by_size.aggregate(float, add, add, name="sums"), Table[int, float])
orders.map(amount).map(amount)  # type: ignore[arg-type]
orders.map(amount, timout=5)  # type: ignore[call-overload]


async def serve(app: App) -> None:
    assert_type(await app.get(spent, "k"), float | None)
    assert_type(await app.get(spent, "k", remote=True), float | None)
    assert_type(await anext(app.scan(spend, prefix="k", remote=True)), tuple[str, list[Windowed[float]]])
    assert_type(await app.get(lines, "k"), dict[int, Order])
    assert_type(await app.get(spend, "k"), list[Windowed[float]])
