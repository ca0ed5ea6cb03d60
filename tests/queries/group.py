"""An app that counts, and groups of its workers on the in-memory broker. They ask each other over loopback."""

from asyncstreams import Topology
from tests.observe.rig import keyed, until

TOKEN = "correct-horse-battery-staple"
KEYS = 60
COUNTS = {f"k{number}": 2 for number in range(KEYS)}


def counting(source="in"):
    topology = Topology("counting", commit_interval=0.02)
    return topology, topology.source(source, value=int).count(name="counts")


def launch(rig, topology, **settings):
    defaults = {"query_token": TOKEN, "query_address": "127.0.0.1:0", "session_timeout": 1}
    return rig.launch(topology, **defaults | settings)


async def until_shared(apps):
    """Waits until the four partitions run, and are spread evenly."""

    def is_shared():
        statuses = [app.status() for app in apps]
        held = [len(status.partitions) for status in statuses]
        is_even = sum(held) == 4 and max(held) - min(held) <= 1
        return is_even and all(status.ready and status.workers == len(apps) for status in statuses)

    await until(is_shared, timeout=50)


async def pairs(scan):
    return [pair async for pair in scan]


async def until_counted(apps, counts, expected=COUNTS):
    async def is_counted():
        return {key: value for app in apps for key, value in await pairs(app.scan(counts))} == expected

    await until(is_counted)


async def start(rig, *settings):
    """A worker for each of `settings`, once they have committed `COUNTS`."""
    topology, counts = counting()
    rig.cluster.create_topic("in", 4)
    launches = [launch(rig, topology, **each) for each in settings]
    apps = [each.app for each in launches]
    await until_shared(apps)
    rig.send("in", keyed(2 * KEYS, KEYS))
    await until_counted(apps, counts)
    return topology, counts, launches


async def key_of(app, counts):
    return (await pairs(app.scan(counts)))[0][0]
