"""Triage support tickets with a slow model, and escalate a customer whose third ticket in a row is angry.

asyncstreams run docs/examples/demo.py:topology --input docs/examples/tickets.jsonl --key customer
"""

import asyncio
import random
from dataclasses import dataclass

from asyncstreams import Context, Record, Retry, Store, Topology

QUEUES = {"billing": ("charge", "invoice", "refund"), "shipping": ("parcel", "deliver", "order")}


@dataclass
class Ticket:
    id: int
    customer: str
    text: str


@dataclass
class Triaged:
    ticket: int
    queue: str
    angry: bool


async def ask_model(ticket: Ticket) -> Triaged:
    """Stands in for a call to a language model, and takes about as long."""
    await asyncio.sleep(random.Random(ticket.id).uniform(0.5, 1.1))
    text = ticket.text.lower()
    queue = next((queue for queue, words in QUEUES.items() if any(word in text for word in words)), "product")
    return Triaged(ticket.id, queue, angry="!" in text)


angry_streak = Store("angry_streak", list[int])


def escalate(record: Record[str, Triaged], ctx: Context[str]) -> None:
    """Sees each customer's tickets in the order they were written, however the calls above finish."""
    streak = [*ctx.state(angry_streak).get([]), record.value.ticket] if record.value.angry else []
    ctx.state(angry_streak).set(streak)
    if len(streak) == 3:
        ctx.emit(f"Call them: tickets {streak} were all angry")


topology = Topology("support")
triaged = topology.source("tickets", value=Ticket).map(ask_model, timeout=5, retry=Retry(3))
triaged.sink("triaged")
triaged.process(escalate, stores=[angry_streak]).sink("escalations")
