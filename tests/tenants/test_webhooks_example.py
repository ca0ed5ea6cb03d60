import runpy
from collections import defaultdict
from contextlib import asynccontextmanager
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace

from aiohttp import web
from aiohttp.test_utils import TestServer

from asyncstreams.testing import Harness

EXAMPLE = runpy.run_path(str(Path(__file__).parents[2] / "docs" / "examples" / "webhooks.py"))


async def send(harness, tenant, number=0, key="order"):
    await harness.send("events", {"tenant": tenant, "kind": "paid", "data": {"n": number}}, key=f"{tenant}/{key}")


class Endpoints:
    """Stands in for the HTTP client. A tenant's URL is its name."""

    def __init__(self):
        self.statuses = {"well": 204, "back": 503, "dead": 503, "gone": 410}
        self.attempts = defaultdict(list)

    @asynccontextmanager
    async def post(self, url, json, headers, allow_redirects):
        self.attempts[url].append((json["data"]["n"], headers["Webhook-Id"], self.statuses[url]))
        yield SimpleNamespace(status=self.statuses[url])


async def test_deliveries_are_retried_for_days_and_delay_no_other_tenant():
    client = Endpoints()
    fakes = {EXAMPLE["http"]: client, EXAMPLE["endpoints"]: {name: name for name in client.statuses}}
    async with Harness(EXAMPLE["topology"], resources=fakes, failure_limit=3) as harness:
        for number in range(5):
            await send(harness, "gone", number)
            await send(harness, "back", number)
            await send(harness, "well", number)
        await send(harness, "dead")
        assert len(client.attempts["well"]) == 5
        assert [each.name for each in harness.status().tenants if each.paused_by] == ["gone"]
        await harness.advance(timedelta(days=1))
        client.statuses |= {"back": 204, "gone": 204}
        await harness.control.resume(tenant="gone")
        await harness.advance(1)
        await harness.restart(crash=True)
        await harness.advance(timedelta(days=3))
        letters = [letter.record.key for letter in harness.dead_letters]
    assert letters == [b"gone/order"] * 3 + [b"dead/order"]
    assert [number for number, _, status in client.attempts["back"] if status == 204] == list(range(5))
    assert [number for number, _, status in client.attempts["gone"] if status == 204] == [3, 4]
    assert 18 <= len(client.attempts["dead"]) <= 25
    assert len({id for _, id, _ in client.attempts["dead"]}) == 1


async def test_it_posts_to_a_real_endpoint(monkeypatch):
    bodies = []

    async def receive(request):
        bodies.append(await request.json())
        return web.Response(status=204)

    app = web.Application()
    app.router.add_post("/", receive)
    async with TestServer(app) as server:
        monkeypatch.setenv("WEBHOOK_ENDPOINTS", f'{{"acme": "{server.make_url("/")}"}}')
        async with Harness(EXAMPLE["topology"], clock="real") as harness:
            await send(harness, "acme")
            await send(harness, "stranger")
            while not bodies:
                await harness.advance(0.01)
            assert ["no endpoint" in letter.error for letter in harness.dead_letters] == [True]
    assert bodies == [{"kind": "paid", "data": {"n": 0}}]
