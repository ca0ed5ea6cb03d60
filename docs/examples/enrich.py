"""Summarises tickets through an HTTP API that limits both requests and tokens.

SUMMARY_API=http://localhost:8000 asyncstreams run enrich.py:topology
"""

import os
from collections.abc import AsyncIterator
from dataclasses import dataclass

import aiohttp

from asyncstreams import Breaker, Limit, Reject, Retry, RetryAfter, Topology, resource

LONGEST_SUMMARY = 50

requests = Limit(50, per=1)
tokens = Limit(4000, per=1)


@dataclass
class Ticket:
    text: str


@dataclass
class Summary:
    text: str
    tokens: int


@resource
async def api() -> AsyncIterator[aiohttp.ClientSession]:
    async with aiohttp.ClientSession(os.environ["SUMMARY_API"]) as session:
        yield session


async def summarise(ticket: Ticket) -> Summary:
    # The cost is known only afterwards, so take the most that it can be and give back the rest.
    most = len(ticket.text.split()) + LONGEST_SUMMARY
    await tokens.take(most)
    async with api.get().post("/summaries", json={"text": ticket.text, "max_tokens": LONGEST_SUMMARY}) as reply:
        if reply.status == 429:
            delay = float(reply.headers.get("Retry-After", 1))
            requests.pause(delay)
            tokens.pause(delay)
            raise RetryAfter(delay)
        if reply.status == 422:
            raise Reject(await reply.text())
        reply.raise_for_status()
        body = await reply.json()
    tokens.refund(most - body["tokens"])
    return Summary(body["summary"], body["tokens"])


topology = Topology("enrich", resources=[api], dead_letter="tickets-dead")
tickets = topology.source("tickets", value=Ticket)
tickets.map(summarise, rate=requests, timeout=10, retry=Retry(5), breaker=Breaker()).sink("summaries")
