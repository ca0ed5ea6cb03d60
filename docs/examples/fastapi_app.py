"""A topology inside FastAPI. Any worker answers for any key, by asking the worker that has it.

Each worker needs an address of its own, so start one uvicorn for each, and not `uvicorn --workers`:

    ASYNCSTREAMS_ADVERTISE=http://localhost:8001 uvicorn --app-dir docs/examples fastapi_app:api --port 8001
    ASYNCSTREAMS_ADVERTISE=http://localhost:8002 uvicorn --app-dir docs/examples fastapi_app:api --port 8002
"""

import asyncio
import os
import signal
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import httpx
from fastapi import FastAPI, HTTPException, Request

from asyncstreams import NotLocal, Topology
from asyncstreams.monitoring import Status

topology = Topology("visits")
visits = topology.source(os.environ.get("VISITS_TOPIC", "visits")).count(name="visits")


@asynccontextmanager
async def lifespan(api: FastAPI) -> AsyncIterator[dict[str, object]]:
    async with topology.running() as streams, httpx.AsyncClient(timeout=5, trust_env=False) as peers:
        try:
            yield {"streams": streams, "peers": peers}
        except asyncio.CancelledError:
            # The worker has failed. uvicorn would log that and go on serving, so ask it to stop.
            signal.raise_signal(signal.SIGTERM)
            raise


api = FastAPI(lifespan=lifespan)


@api.get("/visits")
async def count_visits(request: Request, user: str, forwarded: bool = False) -> int:
    try:
        return await request.state.streams.get(visits, user) or 0
    except NotLocal as elsewhere:
        # During a rebalance or a restore nobody may have the key, so a request is passed on only once.
        if elsewhere.owner is None or forwarded:
            raise HTTPException(503, str(elsewhere), {"Retry-After": "1"}) from None
        return await ask(request.state.peers, elsewhere.owner, user)


async def ask(peers: httpx.AsyncClient, owner: str, user: str) -> int:
    try:
        reply = await peers.get(f"{owner}/visits", params={"user": user, "forwarded": True})
        return int(reply.raise_for_status().json())
    except httpx.HTTPError:
        raise HTTPException(503, "The worker that has this key cannot answer yet.", {"Retry-After": "1"}) from None


@api.get("/status")
async def status(request: Request) -> Status:
    return request.state.streams.status()
