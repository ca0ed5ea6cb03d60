"""Score each order, sum every customer's orders over five minutes, and alert on orders that go unpaid.

Orders and payments are keyed by order, and customers by customer.

asyncstreams run docs/examples/fraud.py:topology
"""

import asyncio
import random
from dataclasses import dataclass
from datetime import datetime, timedelta

from asyncstreams import Retry, Topology, Tumbling


@dataclass
class Order:
    customer: str
    cents: int
    placed: datetime


@dataclass
class Payment:
    paid: datetime


@dataclass
class Customer:
    cents_limit: int


@dataclass
class Scored:
    order: Order
    risk: float


@dataclass
class Spend:
    cents: int = 0
    risk: float = 0
    over_limit: bool = False


async def score(order: Order) -> Scored:
    """Stands in for a call to a risk model. Calls finish in any order, and no result below depends on it."""
    await asyncio.sleep(random.uniform(0.01, 0.3))
    return Scored(order, risk=min(1, order.cents / 100_000))


def add(spend: Spend, pair: tuple[Scored, Customer]) -> Spend:
    scored, customer = pair
    cents = spend.cents + scored.order.cents
    return Spend(cents, max(spend.risk, scored.risk), over_limit=cents > customer.cents_limit)


topology = Topology("fraud")
orders = topology.source("orders", value=Order, timestamp=lambda order: order.placed, idle=10)
payments = topology.source("payments", value=Payment, timestamp=lambda payment: payment.paid, idle=10)
customers = topology.table("customers", value=Customer)

scored = orders.map(score, timeout=5, retry=Retry(5))
by_customer = scored.key_by(lambda scored: scored.order.customer, name="by-customer", key=str)
windows = by_customer.join(customers).window(Tumbling(timedelta(minutes=5), grace=30))
windows.aggregate(Spend, add, name="five-minutes").final().sink("spend")

paid = orders.left_join(payments, within=timedelta(minutes=15), grace=30, name="paid")
paid.filter(lambda pair: pair[1] is None).map(lambda pair: pair[0]).sink("unpaid")
