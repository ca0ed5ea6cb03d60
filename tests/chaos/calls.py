"""Two more streams of the app under fire, for the features for paid calls.

Orders belong to tenants. Each is split into parts with checkpoints, and then delivered, which for some takes several
attempts with long waits between. Edits supersede each other. Handlers note what they see in files beside the journal.
"""

import asyncio
import json
import os
import random
import time

from asyncstreams import Context, Record, Reject, Retry, Store, Topology
from tests.support.checkers import fold
from tests.support.processes import noted

JOURNAL, LONG_WAIT, LAST_DELAYED = "TEST_JOURNAL", "TEST_LONG_WAIT", "TEST_LAST_DELAYED"
ORDERS, DELIVERED, EDITS, RENDERED, DEAD = "orders", "delivered", "edits", "rendered", "dead"
TENANT_CONCURRENCY = 5
ATTEMPTS = 3  # Of an order that is delayed.

order_checksums = Store("order-checksums", int)


class Flaky(Exception):
    pass


def customer_of(id: int) -> int:
    return fold(1, id) % 500


def tenant_of(id: int) -> str:
    """One tenant has half of the orders."""
    return f"tenant-{max(0, customer_of(id) % 10 - 4)}"


def document_of(id: int) -> int:
    return fold(2, id) % 40


def count_parts(id: int) -> int:
    return (0, 1, 2, 3, 3, 12)[fold(3, id) % 6]


def is_poison(id: int) -> bool:
    return count_parts(id) > 0 and id % 37 == 0


def is_delayed(id: int) -> bool:
    """Only early orders are, and at most one of a customer, so that their waits end with the storm."""
    if id > int(os.environ[LAST_DELAYED]) or id % 10 != 1:
        return False
    return all(customer_of(earlier) != customer_of(id) for earlier in range(1, id, 10))


def note(subject: str, *row: object) -> None:
    with open(f"{os.environ[JOURNAL]}-{subject}", "ab", buffering=0) as file:
        file.write(json.dumps(row).encode() + b"\n")


def split(id: int) -> list[tuple[int, int]]:
    return [(id, number) for number in range(count_parts(id))]


async def pack(part: tuple[int, int]) -> tuple[int, int]:
    id, number = part
    with noted(f"{os.environ[JOURNAL]}-parts", id, str(number)):
        await asyncio.sleep(random.uniform(0, 0.5 if random.random() < 0.02 else 0.02))
    if is_poison(id) and number == count_parts(id) // 2:
        raise Reject("poison")
    if random.random() < 0.03:
        raise Flaky
    return number, random.getrandbits(62)


def join(pair: tuple[int, list[tuple[int, int]]]) -> int:
    id, results = pair
    note("gathered", id, results, time.time())
    return id


def nothing() -> None:
    pass


async def deliver(record: Record[str, int], ctx: Context[tuple[int, int]]) -> None:
    """An attempt is noted only once a fresh checkpoint has shown that its worker still has the task."""
    id = record.value
    if is_delayed(id):
        began = time.time()
        await ctx.checkpoint(f"{began}", nothing)
        note("tries", id, ctx.attempt, began)
        if ctx.attempt < ATTEMPTS:
            raise Flaky
    checksum = fold(ctx.state(order_checksums).get(0), id)
    ctx.state(order_checksums).set(checksum)
    ctx.emit((id, checksum))


async def render(id: int) -> int:
    await asyncio.sleep(random.uniform(0, 3))
    return id


def add_streams(topology: Topology) -> None:
    wait = float(os.environ.get(LONG_WAIT, 1))
    orders = topology.source(
        ORDERS, value=int, overflow="park", tenant=tenant_of, tenant_concurrency=TENANT_CONCURRENCY
    )
    flaky = Retry(None, delay=0.02, on=Flaky)
    packed = orders.gather(split, pack, checkpoint=True, name="pack", retry=flaky, on_error="dead_letter").map(join)
    schedule = Retry(ATTEMPTS, delay=wait, max_delay=wait, jitter=0, on=Flaky)
    packed.process(deliver, stores=[order_checksums], checkpoint=True, name="deliver", retry=schedule).sink(DELIVERED)
    topology.source(EDITS, value=int, supersede="running").map(render).sink(RENDERED)
