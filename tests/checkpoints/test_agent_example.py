"""docs/examples/agent.py, against a model that asks for two tools and then answers."""

import asyncio
import json
from collections import Counter

from aiohttp import web
from aiohttp.test_utils import TestServer

from asyncstreams.testing import Harness
from tests.flow.test_flow_examples import example


class Api:
    """The weather tool fails once, and the first request for the final answer is never answered."""

    def __init__(self):
        self.keys = {"plan": [], "weather": [], "calendar": [], "answer": []}
        self.is_stuck = asyncio.Event()

    async def chat(self, request):
        messages = await request.json()
        if len(messages) == 1:
            self._note("plan", request)
            events = [{"token": "Checking."}, *({"tool": tool, "argument": "Oslo"} for tool in ("weather", "calendar"))]
        elif self._note("answer", request) == 1:
            self.is_stuck.set()
            await asyncio.Event().wait()
        else:
            events = [{"token": f"{result};"} for result in messages[2:]]
        return web.Response(text="".join(json.dumps(event) + "\n" for event in events))

    async def tools(self, request):
        call = await request.json()
        if self._note(call["tool"], request) == 1 and call["tool"] == "weather":
            return web.Response(status=503)
        return web.Response(text=f"{call['tool']} of {call['argument']}")

    def _note(self, what, request):
        self.keys[what].append(request.headers["Idempotency-Key"])
        return len(self.keys[what])


async def test_the_agent_repeats_only_the_calls_that_failed_or_were_cut_off(monkeypatch):
    api, app = Api(), web.Application()
    app.add_routes([web.post("/chat", api.chat), web.post("/tools", api.tools)])
    async with TestServer(app, handler_cancellation=True) as server:
        monkeypatch.setenv("AGENT_API", str(server.make_url("")))
        async with Harness(example("agent.py"), clock="real") as harness:
            await harness.send("questions", "Can I ski on Friday?", key="ann", wait=False)
            await api.is_stuck.wait()
            await harness.restart(crash=True)
            answers, tokens = harness.read("answers"), harness.read("tokens")
    assert [answer.value["text"] for answer in answers] == ["weather of Oslo;calendar of Oslo;"]
    assert [(token.key, token.value["turn"], token.value["place"]) for token in tokens] == [
        ("ann", 0, 0),
        ("ann", 1, 0),
        ("ann", 1, 1),
    ]
    counts = Counter(key for keys in api.keys.values() for key in keys)
    assert {what: counts[keys[0]] for what, keys in api.keys.items()} == {
        "plan": 1,
        "weather": 2,
        "calendar": 1,
        "answer": 2,
    }
