"""An agent that answers questions. It calls a model and tools, pays for each call once, and streams its tokens.

AGENT_API=http://localhost:8000 asyncstreams run agent.py:topology

The model answers in lines of JSON, each with either a `token` of text or a `tool` to call with an `argument`.
"""

import asyncio
import json
import os
from collections.abc import AsyncIterator
from dataclasses import dataclass, field

import aiohttp

from asyncstreams import Context, Record, Reject, Retry, Topology, resource

MOST_TURNS = 8


@dataclass
class ToolCall:
    tool: str
    argument: str


@dataclass
class Turn:
    text: str = ""
    calls: list[ToolCall] = field(default_factory=list)


@dataclass
class Token:
    """A turn that is cut off starts again from `place` 0, and a reader then drops what it had of that turn."""

    turn: int
    place: int
    text: str


@dataclass
class Answer:
    text: str


@resource
async def api() -> AsyncIterator[aiohttp.ClientSession]:
    async with aiohttp.ClientSession(os.environ["AGENT_API"], raise_for_status=True) as session:
        yield session


async def ask_model(ctx: Context[Answer], number: int, messages: list[str]) -> Turn:
    turn, place = Turn(), 0
    headers = {"Idempotency-Key": f"{ctx.id}-{number}"}
    async with api.get().post("/chat", json=messages, headers=headers) as reply:
        async for line in reply.content:
            event = json.loads(line)
            if "tool" in event:
                turn.calls.append(ToolCall(event["tool"], event["argument"]))
            else:
                await ctx.send("tokens", Token(number, place, event["token"]))
                turn.text += event["token"]
                place += 1
    return turn


async def run_tool(call: ToolCall, key: str) -> str:
    body = {"tool": call.tool, "argument": call.argument}
    async with api.get().post("/tools", json=body, headers={"Idempotency-Key": key}) as reply:
        return await reply.text()


async def answer(record: Record[str, str], ctx: Context[Answer]) -> None:
    messages = [record.value]
    for number in range(MOST_TURNS):
        turn = await ctx.checkpoint(f"turn-{number}", ask_model, ctx, number, messages)
        if not turn.calls:
            ctx.emit(Answer(turn.text))
            return
        calls = {f"tool-{number}-{place}": call for place, call in enumerate(turn.calls)}
        running = [ctx.checkpoint(name, run_tool, call, f"{ctx.id}-{name}") for name, call in calls.items()]
        messages += [turn.text, *await asyncio.gather(*running)]
    raise Reject(f"no answer after {MOST_TURNS} turns")


topology = Topology("agent", resources=[api], dead_letter="questions-dead")
questions = topology.source("questions", value=str)
questions.process(answer, checkpoint=True, name="answer", timeout=300, retry=Retry(5)).sink("answers")
