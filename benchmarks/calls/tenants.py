"""A quiet tenant beside a flood, on one worker and 4 partitions. Each record has its own key.

- quiet-tenant: the worker can make 2,000 calls a second. The quiet tenant sends 50 records a second, first alone and
  then while another sends 5,000, so that the buffer fills and most of the flood is parked. A record's latency runs
  from its sending until its call returns. The wait for the next commit is left out, since it would hide any delay.
"""

import json
import time
from itertools import count
from statistics import quantiles

from benchmarks.calls.rig import Figures, Rig, row
from benchmarks.errors import Failure
from benchmarks.targets import Target

QUIET_RATE = 50
FLOOD_FACTOR = 100
_STARVED = "The worker must be able to read and park the flood. Check that it has a core to itself."


def quiet_tenant(rig: Rig) -> Figures:
    alone, flooded = (2, 6) if rig.smoke else (10, 20)
    rig.create_topics()
    worker = rig.start("tenants_app")
    sender = _Sender(rig)
    sender.send("warm-up", 1, flood=10)
    rig.watch(lambda: rig.committed() >= sender.sent, "did not finish its records")
    sender.send("alone", alone, flood=0)
    worker.sample()
    cpu_before = worker.cpu[-1][1]
    sender.send("quiet", flooded, flood=FLOOD_FACTOR)
    worker.sample()
    cpu = worker.cpu[-1][1] - cpu_before
    rig.idle(3)
    latencies: dict[str, list[float]] = {"warm-up": [], "alone": [], "quiet": [], "flood": []}
    for message in rig.outputs():
        tenant, latency = json.loads(message.value())
        latencies[tenant].append(latency)
    if len(latencies["quiet"]) < flooded * QUIET_RATE:
        raise Failure("had not finished the quiet tenant's records three seconds after the last", _STARVED)
    p99_alone, p99 = (quantiles(latencies[tenant], n=100)[-1] for tenant in ("alone", "quiet"))
    return {
        "p99_ratio": p99 / p99_alone,
        "p99_alone_ms": p99_alone,
        "p99_ms": p99,
        "flood_left": sender.sent - sum(map(len, latencies.values())),
        "cpu_us": 1e6 * cpu / (flooded * QUIET_RATE * (1 + FLOOD_FACTOR)),
    }


class _Sender:
    def __init__(self, rig: Rig) -> None:
        self.sent = 0
        self._rig = rig
        self._keys = count()

    def send(self, tenant: str, seconds: int, flood: int) -> None:
        """Each of the tenant's records goes behind `flood` of the other's."""
        producer = self._rig.broker.producer
        began = time.monotonic()
        for tick in range(seconds * QUIET_RATE):
            time.sleep(max(0, began + tick / QUIET_RATE - time.monotonic()))
            for name in ["flood"] * flood + [tenant]:
                producer.produce(self._rig.source, f'["{name}", {time.time()}]', b"%d" % next(self._keys))
            producer.poll(0)
            self.sent += flood + 1
        producer.flush()


ROWS = {"quiet-tenant": quiet_tenant}
TARGETS = [Target("A quiet tenant's p99 beside a flood, against alone", "p99_ratio", row("quiet-tenant"), high=1.5)]
