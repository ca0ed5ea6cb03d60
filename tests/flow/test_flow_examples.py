import math
import os
import runpy
import time
from collections import Counter
from pathlib import Path
from random import Random

import asyncpg
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from asyncstreams.testing import Harness
from tests.support.checkers import ExactlyOnce, History, Input, KeyOrder, NoLoss, Output
from tests.support.postgres import find_binaries, running_postgres


def example(name):
    return runpy.run_path(str(Path(__file__).parents[2] / "docs" / "examples" / name))["topology"]


class SummaryApi:
    """Allows so many requests and tokens a second, and fails once on a text that says "flaky".

    It saves up the allowance of at most `seconds`.
    """

    def __init__(self, seconds, **limits):
        self.seconds, self.limits, self.left, self.at = seconds, limits, dict(limits), time.monotonic()
        self.statuses, self.failed = Counter(), set()

    def admits(self, **costs):
        elapsed, self.at = time.monotonic() - self.at, time.monotonic()
        for name, rate in self.limits.items():
            self.left[name] = min(self.seconds * rate, self.left[name] + elapsed * rate)
        if any(cost > self.left[name] for name, cost in costs.items()):
            return False
        self.left = {name: left - costs[name] for name, left in self.left.items()}
        return True

    def answer(self, text):
        words = text.split()
        if not self.admits(requests=1, tokens=len(words) + 1):
            return web.Response(status=429, headers={"Retry-After": "1"})
        if not words:
            return web.Response(status=422, text="nothing to summarise")
        if "flaky" in words and text not in self.failed:
            self.failed.add(text)
            return web.Response(status=503)
        return web.json_response({"summary": words[0], "tokens": len(words) + 1})

    async def handle(self, request):
        response = self.answer((await request.json())["text"])
        self.statuses[response.status] += 1
        return response


@pytest.mark.parametrize(
    ("limits", "words", "throttled"),
    [
        ({"requests": 60, "tokens": 4800}, 1, False),
        ({"requests": 60, "tokens": 4800}, 90, False),
        ({"requests": 40, "tokens": 4800}, 1, True),
        ({"requests": 60, "tokens": 3000}, 60, True),
    ],
    ids=["at the request limit", "at the token limit", "fewer requests than promised", "fewer tokens than promised"],
)
async def test_enrich(limits, words, throttled, monkeypatch):
    seconds = 1 if throttled else math.inf  # A busy machine bunches requests that were sent in good time.
    api, app, count = SummaryApi(seconds, **limits), web.Application(), 75
    app.router.add_post("/summaries", api.handle)
    texts = [f"{id}{' word' * words}" for id in range(count)]
    texts[3], texts[5] = "", "5 flaky"
    async with TestServer(app, host="127.0.0.1") as server:
        monkeypatch.setenv("SUMMARY_API", str(server.make_url("/")))
        async with Harness(example("enrich.py"), clock="real", partitions=2) as harness:
            for id, text in enumerate(texts):
                await harness.send("tickets", {"text": text}, key=str(id % 60), wait=False)
            await harness.advance()
            summaries = [Output(int(record.value["text"])) for record in harness.read("summaries")]
            [letter] = harness.dead_letters
    history = History([Input(id, id % 60) for id in range(count)], outputs=summaries, failing={3}, dead_letters=[3])
    history.check(KeyOrder(repeats=False), NoLoss(), ExactlyOnce())
    assert (letter.record.key, letter.error) == (b"3", "Reject: nothing to summarise")
    assert (api.statuses[200], api.statuses[503]) == (count - 1, 1)
    assert 0 < api.statuses[429] < count if throttled else api.statuses[429] == 0


@pytest.fixture
def postgres():
    if (binaries := find_binaries()) is None:
        give_up = pytest.fail if os.environ.get("CI") else pytest.skip
        give_up("This test runs real PostgreSQL: install its server, such as Debian's postgresql package.")
    with running_postgres(binaries) as url:
        yield url


async def test_replicate(postgres, monkeypatch):
    monkeypatch.setenv("DATABASE_URL", postgres)
    random, expected = Random(0), {}
    async with Harness(example("replicate.py"), clock="real", partitions=3) as harness:
        for number in range(1500):
            key, name = f"p{random.randrange(400)}", f"'); DROP TABLE products; -- {number}"
            if number == 700:
                await harness.send("products", {"name": "bad", "cents": -1}, key=key, wait=False)
            elif random.random() < 0.2:
                await harness.send("products", None, key=key, wait=False)
                expected.pop(key, None)
            else:
                await harness.send("products", {"name": name, "cents": number}, key=key, wait=False)
                expected[key] = (name, number)
        await harness.advance()
        [letter] = harness.dead_letters
    assert letter.record.value == b'{"name":"bad","cents":-1}'
    assert "products_cents_check" in letter.error
    connection = await asyncpg.connect(postgres)
    try:
        rows = await connection.fetch("SELECT id, name, cents, xmin::text AS transaction FROM products")
    finally:
        await connection.close()
    assert {row["id"]: (row["name"], row["cents"]) for row in rows} == expected
    assert len({row["transaction"] for row in rows}) < len(rows) / 4
