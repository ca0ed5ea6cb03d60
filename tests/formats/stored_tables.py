"""An app with the state that `stored_app.py` lacks: derived tables, history, maps, `distinct` and calendars."""

from msgspec import Struct

from asyncstreams import Calendar, Context, MapStore, Topology
from asyncstreams._formats import names
from tests.formats.samples import NOON
from tests.formats.stored_app import GROUP, Day, with_id

basket = MapStore("basket", tuple[str, int], int, ttl=600)


class Order(Struct):
    customer: int | None
    cents: int


def cents(order: Order) -> int:
    return order.cents


def collect(record, ctx: Context[list[tuple[tuple[str, int], int]]]) -> None:
    ctx.state(basket).set(("item", record.value), record.offset)
    ctx.emit(sorted(ctx.state(basket).items()))


def build(world):
    topology = Topology(GROUP)
    orders = topology.source("orders", value=Order | None).to_table(name="open", value=Order, ttl=3600)
    countries = topology.table("countries", key=int, value=str)
    placed = orders.left_join(countries, on=lambda order: order.customer, name="placed")
    large = orders.map(cents, name="cents").filter(lambda amount: amount > 1, name="large")
    by_country = placed.group_by(lambda pair: pair[1], name="by-country", key=str)
    revenue = by_country.aggregate(
        int, lambda total, pair: total + pair[0].cents, lambda total, pair: total - pair[0].cents, name="revenue"
    )
    scans = topology.source("scans", value=int)
    outputs = {
        "both": large.outer_join(placed, name="both").changes(),
        "shares": revenue.join(by_country.count(name="count"), name="shares").changes(),
        "baskets": scans.distinct(within=600, name="once").process(collect, stores=[basket]),
        "days": scans.window(Calendar("day", zone="Europe/Oslo")).count(name="days").changes(),
        "priced": scans.left_join(topology.table("prices", value=int, history=3600)),
    }
    for topic, stream in outputs.items():
        stream.records().map(with_id, name=f"{topic}-id").sink(topic)
    return topology, list(outputs)


class TablesDay(Day):
    build = staticmethod(build)

    async def morning(self):
        await self._play(
            (-60, "countries", 7, "NO"),
            (-59, "countries", 8, "SE"),
            (-50, "orders", "a", Order(7, 1)),
            (-49, "orders", "b", Order(7, 2)),
            (-48, "orders", "c", Order(None, 4)),
            (-47, "orders", "d", Order(9, 8)),
            (-46, "orders", "e", Order(7, 16)),
            (-45, "orders", "e", Order(8, 16)),
            (-44, "orders", "f", Order(8, 32)),
            (-43, "orders", "f", None),
            (-40, "prices", "ann", 10),
            (-30, "prices", "ann", None),
            (-20, "prices", "ann", 30),
            (-39, "scans", "ann", 1),
            (-38, "scans", "ann", 2),
        )
        await self.harness.advance(60)

    async def afternoon(self):
        await self._play(
            (-37, "scans", "ann", 1),
            (-25, "scans", "ann", 3),
            (10, "countries", 9, "SE"),
            (11, "orders", "a", Order(8, 64)),
            (12, "orders", "b", None),
            (13, "countries", 8, None),
            (600, "scans", "ann", 1),
        )
        await self.harness.end()

    def dump(self):
        """Topics get new ids when a dump is loaded, and must not pass for ones that were made again."""
        return {topic: stored for topic, stored in super().dump().items() if topic != names.source_ids(GROUP)}

    async def _play(self, *records):
        for second, topic, key, value in records:
            await self.harness.send(topic, value, key=key, timestamp=NOON + 1000 * second)
