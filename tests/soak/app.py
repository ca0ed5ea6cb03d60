"""The soak's worker: the chaos run's app and the shop, in a program that keeps asking the other workers for state.

Its arguments are settings, as JSON.
"""

import asyncio
import itertools
import json
import logging
import os
import random
import signal
import sys
from contextlib import suppress

from msgspec import to_builtins

from asyncstreams import App, BrokerError, NotLocal
from asyncstreams.postgres import Database
from tests.chaos.app import build
from tests.chaos.calls import JOURNAL, note
from tests.soak import shop

DATABASE = "TEST_DATABASE"
LAST_CALL = "last-call"  # Once this file is beside the journal, each worker notes all the tables.

database = Database(os.environ.get(DATABASE, "postgresql://127.0.0.1:1/unset"), min_size=1, max_size=3)
topology = build(database)
tables = shop.add_streams(topology, database)


async def rows_of(app: App, name: str) -> list:
    return to_builtins([row async for row in app.scan(tables[name], remote=True)])


async def ask(app: App, turn: int) -> None:
    if os.path.exists(f"{os.environ[JOURNAL]}-{LAST_CALL}"):
        note("tables", {name: await rows_of(app, name) for name in tables})
    elif turn % 10 == 9:
        note("answers", "scan", await rows_of(app, "balances"))
    else:
        account = str(random.randrange(shop.ACCOUNTS))
        note("answers", "get", [(account, await app.get(tables["balances"], account, remote=True))])


async def keep_asking(app: App) -> None:
    for turn in itertools.count():
        await asyncio.sleep(2)
        with suppress(NotLocal):
            await ask(app, turn)


async def main(settings: dict) -> None:
    stopping = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stopping.set)
    async with topology.running(**settings) as app, asyncio.TaskGroup() as group:
        asking = group.create_task(keep_asking(app))
        await stopping.wait()
        asking.cancel()


if __name__ == "__main__":
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("asyncstreams").setLevel(logging.INFO)
    try:
        asyncio.run(main(json.loads(sys.argv[1])))
    except BrokerError as error:
        sys.exit(f"error: {error}")
