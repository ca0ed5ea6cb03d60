"""Plays the story in the harness with no deploy, and prints what had been written after each act, and the last state.

Run under the release, this gives the results and the ids that its users have come to rely on.
"""

import asyncio
import sys
import tempfile
from pathlib import Path

import msgspec

from asyncstreams.testing import Harness
from tests.upgrade.app import Shop
from tests.upgrade.story import KEYS, PARTITIONS, acts, arrange


async def state_of(shop, app):
    found = {name: [await app.get(stored, key) for key in KEYS] for name, stored in shop.stored.items()}
    return msgspec.json.decode(msgspec.json.encode(found))


async def play(act, shop, harness, mended, start):
    for each in act.inputs:
        timestamp = start + 1000 * each.second
        topic = shop.topic(each.source)
        await harness.send(topic, each.data, each.key, timestamp=timestamp, headers=each.headers, wait=False)
    for trouble in act.mends:
        (mended / trouble).touch()
    await harness.advance(2)
    if act.mends:
        await harness.replay()
    results = [(each.key, each.value) for each in harness.read(shop.topic("results"), bytes, key=bytes)]
    return arrange(results, [(each.key, each.headers) for each in harness.read(shop.topic("dead"), bytes, key=bytes)])


async def main(group, start, deploys):
    with tempfile.TemporaryDirectory() as mended:
        shop = Shop(group, mended)
        async with Harness(shop.topology, partitions=PARTITIONS) as harness:
            written = [await play(act, shop, harness, Path(mended), start) for act in acts(deploys)]
            sys.stdout.buffer.write(msgspec.json.encode([written, await state_of(shop, harness)]))


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3])))
