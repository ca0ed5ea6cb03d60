"""`overflow="park"`: keys that are stuck wait in state, and nobody else waits for them."""

import asyncio

from asyncstreams import Retry, Topology, Tumbling
from asyncstreams._broker.protocol import Partition
from tests.runtime.apps import noting, summing
from tests.runtime.fleet import EPOCH, now, until
from tests.support.checkers import Bounded, ExactlyOnce, KeyOrder, NoBarrier, NoLoss, SerialResults

EXACT = (KeyOrder(), NoLoss(), ExactlyOnce(), SerialResults())
ENDLESS = Retry(None, delay=1, max_delay=300)


class Endpoint:
    """Fails for the keys that start with "down", until it is `up`. Notes the calls that succeed."""

    def __init__(self, fleet):
        self.up = False
        self.calls = []
        self.jobs = []
        self.worker = None
        self._fleet = fleet
        self._succeed = noting(self.calls, lambda id: asyncio.sleep(0.01))

    async def call(self, id):
        self.jobs.append(sum(len(driver.jobs()) for driver in self.worker.worker.membership.drivers()))
        if not self.up and self._fleet.inputs[id].key.startswith("down"):
            raise OSError("down")
        return await self._succeed(id)


async def test_an_endpoint_that_is_down_for_an_hour_stalls_nobody_else(fleet):
    endpoint, down = Endpoint(fleet), {f"down{number}" for number in range(60)}
    topology = summing(endpoint.call, "park", ENDLESS, buffer_records=20, session_timeout=60)
    fleet.cluster.create_topic("in", 1)
    endpoint.worker = fleet.start(topology)
    for minute in range(0, 60, 10):
        if minute == 30:
            await endpoint.worker.crash()
            endpoint.worker = fleet.start(topology)
        fleet.send(*sorted(down), "up", *sorted(down), "up")
        await endpoint.worker.idle_for(10, then=590)
    assert endpoint.worker.tasks[0].parked >= 700
    fleet.history(endpoint.calls).check(NoBarrier(within=10, slow=down))

    endpoint.up = True
    await fleet.drained(within=600)
    history = fleet.history(endpoint.calls)
    history.samples = {"jobs": endpoint.jobs}
    history.check(*EXACT, Bounded(jobs=45))  # The buffer, and as much again for records that have come back.


async def test_a_very_hot_key_stalls_nobody_else_and_keeps_its_order_over_crashes(fleet):
    calls, jobs = [], []

    async def work(id):
        jobs.append(sum(len(task.jobs()) for task in worker.tasks))
        await asyncio.sleep(0.7)

    topology = summing(noting(calls, work), "park", buffer_records=20)
    fleet.cluster.create_topic("in", 1)
    for round in range(3):
        worker = fleet.start(topology)
        fleet.send(*["hot"] * 100, f"cool{round}", *["hot"] * 100, f"cool{round}")
        await asyncio.sleep(10)
        assert worker.tasks[0].parked > 150 * (round + 1)
        await worker.crash()
    worker = fleet.start(topology)
    await fleet.drained(within=600)

    history = fleet.history(calls)
    history.samples = {"jobs": jobs}
    history.check(*EXACT, NoBarrier(within=4, slow={"hot"}), Bounded(jobs=45))


async def test_records_that_were_running_in_a_crash_stay_ahead_of_their_queues(fleet):
    """The next owner's buffer is too small for them, and they must not stall it either."""
    calls, gate = [], asyncio.Event()
    call = noting(calls, lambda id: asyncio.sleep(0) if fleet.inputs[id].key == "free" else gate.wait())
    fleet.cluster.create_topic("in", 1)
    fleet.send(*[f"k{number % 8}" for number in range(80)])
    worker = fleet.start(summing(call, "park", buffer_records=30))
    await asyncio.sleep(5)
    assert fleet.offset() == 0
    assert worker.tasks[0].parked > 50
    await worker.crash()

    fleet.start(summing(call, "park", buffer_records=4))
    await until(lambda: fleet.cluster.fetch_position("app", Partition("in", 0)) == 80)
    await asyncio.sleep(5)
    gate.set()
    await fleet.drained()
    fleet.history(calls).check(*EXACT)


async def test_a_keys_timers_wait_for_its_queue(fleet):
    def on_record(record, ctx):
        ctx.emit([record.key, record.value])
        if record.value < 2:
            ctx.schedule("event", after=10)
            ctx.schedule("wall", after=100, clock="wall")

    def on_timer(timer, ctx):
        ctx.emit([timer.key, timer.name])

    def of(key):
        return [what for whose, what in fleet.read() if whose == key]

    endpoint, topology = Endpoint(fleet), Topology("app", buffer_records=6)
    called = topology.source("in", value=int, overflow="park").map(endpoint.call, retry=Retry(None, max_delay=5))
    called.process(on_record, on_timer=on_timer, name="timers").sink("out")
    fleet.cluster.create_topic("in", 1)
    endpoint.up, endpoint.worker = True, fleet.start(topology)
    fleet.send("down", "up")
    await until(lambda: len(fleet.read()) == 2)
    endpoint.up = False
    fleet.send(*["down"] * 20, timestamp=EPOCH + 1000)
    fleet.send("down", "up", timestamp=EPOCH + 20_000)
    await asyncio.sleep(200)
    assert (of("up"), of("down")) == ([1, "event", 23, "wall"], [0])

    endpoint.up = True
    await until(lambda: "wall" in of("down"))
    assert of("down") == [0, *range(2, 22), "event", 22, "wall"]


async def test_the_watermark_waits_for_the_queue(fleet):
    endpoint, topology = Endpoint(fleet), Topology("app", buffer_records=6)
    called = topology.source("in", value=int, overflow="park").map(endpoint.call, retry=Retry(None, max_delay=5))
    windows = called.key_by(lambda _: "all", name="by", key=str, value=int).window(Tumbling(10))
    windows.count(name="counts").final().map(lambda window: window.value).sink("out")
    fleet.cluster.create_topic("in", 1)
    endpoint.worker = fleet.start(topology)
    fleet.send(*["down"] * 20, "up")
    fleet.send("up", timestamp=EPOCH + 60_000)
    await until(lambda: fleet.offset() == 22)  # Every stuck record is parked, so no unfinished offset holds time back.
    await endpoint.worker.crash()
    endpoint.worker, restarted = fleet.start(topology), now()
    await until(lambda: now() > restarted + 30)
    assert fleet.read() == []

    endpoint.up = True
    await until(fleet.read)
    assert fleet.read() == [21]
