"""Delivers the webhooks of many tenants, in order for each subject, and keeps trying for three days.

WEBHOOK_ENDPOINTS='{"acme": "https://acme.example/hooks"}' asyncstreams run webhooks.py:topology

A record's key is what its events are about, such as an order. One tenant's flood, slow endpoint or outage delays no
other tenant, and a delivery that waits for its next attempt is parked in Kafka.
"""

import json
import os
from collections.abc import AsyncIterator
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import aiohttp

from asyncstreams import Limit, Record, Reject, Retry, RetryAfter, Topology, resource


@dataclass
class Event:
    tenant: str
    kind: str
    data: dict[str, Any]


@resource
async def endpoints() -> AsyncIterator[dict[str, str]]:
    """The URLs come from the operator and never from a record, so no event can choose what the worker calls."""
    yield json.loads(os.environ["WEBHOOK_ENDPOINTS"])


@resource
async def http() -> AsyncIterator[aiohttp.ClientSession]:
    # The client's own limit on connections would be one line for all tenants.
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        yield session


async def deliver(record: Record[str, Event]) -> None:
    event = record.value
    if (url := endpoints.get().get(event.tenant)) is None:
        raise Reject("the tenant has no endpoint")
    body = {"kind": event.kind, "data": event.data}
    headers = {"Webhook-Id": record.id}  # The same in every attempt, so the receiver can drop a repeat.
    async with http.get().post(url, json=body, headers=headers, allow_redirects=False) as reply:
        if reply.status == 429:
            raise RetryAfter(60)
        if 400 <= reply.status < 500 and reply.status != 408:
            raise Reject(f"the endpoint answered {reply.status}")
        if reply.status >= 300:
            raise ConnectionError(f"the endpoint answered {reply.status}")


# After one minute, then two, four and so on, up to every six hours.
schedule = Retry(None, delay=60, max_delay=timedelta(hours=6), within=timedelta(days=3))
per_tenant = Limit(100, per=1, key=lambda record: record.value.tenant)

topology = Topology("webhooks", resources=[endpoints, http], dead_letter="webhooks-dead", failure_limit=100)
events = topology.source(
    "events", value=Event, tenant=lambda event: event.tenant, tenant_concurrency=20, overflow="park"
)
events.records().for_each(deliver, name="deliver", timeout=10, retry=schedule, rate=per_tenant)
