"""Everything that a seed decides before the run: the topology, its input, the limits and the kinds of fault.

Results are promised to be the same in every run only where time is. So input that is out of order behind a
repartition, a second input, and windows that feed a repartition all need a backfill: the whole input there at the
start. Input that arrives during the run is in time order if it is repartitioned, and then none of it may be late.
"""

from itertools import count
from random import Random
from typing import NamedTuple

from asyncstreams import Breaker, Limit, Retry, Topology
from asyncstreams._formats.partitioner import murmur2
from tests.simulation.kept_steps import substitute
from tests.simulation.model import DAWN, DEAD, DUSK, Event
from tests.simulation.paid_steps import PaidHandler, PaidStep
from tests.simulation.part_steps import PaidParts, Parts
from tests.simulation.service import Flaky
from tests.simulation.steps import Batch, Call, Checksum, GlobalJoin, KeyBy, Plain, Reduce, Sink, Split, TableJoin
from tests.simulation.tenancy import Tenancy
from tests.simulation.timed_steps import Alarms, Sessions, SlidingWindows, StreamJoin, Timers, Windows
from tests.simulation.waits import ZOMBIES, vary

GROUP, SOURCE = "app", "in"
WORKER_FAULTS = ("crash", "stop", "freeze", "outage", "rebalance", "compact")
REQUEST_FAULTS = ("lost request", "lost answer", "slow", "late")
CLUSTER_FAULTS = ("silence", "throttle", "strand")
DISK_FAULTS = ("lost disk", "stale disk", "damaged disk")


class Arrival(NamedTuple):
    at: float
    topic: str
    partition: int
    key: str
    event: Event | None
    timestamp: int


class Scenario:
    def __init__(self, seed):
        self._random = random = Random(f"scenario {seed}")
        self._prices = Random(f"checkpoints {seed}")
        self._splits = Random(f"parts {seed}")
        self._names = count()
        pick = random.choice
        self.partitions = pick((1, 1, 2, 2, 3))
        self.workers = pick((1, 2, 2, 2, 3))
        self.backfill = random.random() < 0.5
        self.keys = pick((1, 3, 8, 30))
        self.stateless = random.random() < 0.25
        length = 1 if self.stateless else pick((1, 1, 1, 1, 1, 2, 2, 3))
        self.disorder = pick((0, 60, 400)) if self.backfill or length == 1 else 0
        self.overflow = "wait" if self.stateless else self._overflow()
        self.order = "partition" if self.overflow == "wait" and random.random() < 0.1 else "key"
        self.beside = None  # The step that joins a second input.
        self.stages = [self._stage(number, last=number == length - 1) for number in range(length)]
        self.tenancy = Tenancy(seed, self.stages)
        self.arrivals = self._input(pick((12, 12, 24, 24, 70)) // (1 + length // 2))
        self.settings = {
            "guarantee": pick(("at_least_once", "at_least_once", "exactly_once")),
            "offset_reset": pick(("earliest", "latest", "error")),
            "concurrency": pick((1, 4, 100, 100)),
            "buffer_records": pick((2, 6, 12, 1000)),
            "buffer_bytes": pick((300, 1 << 20, 1 << 20)),
            "cache_bytes": pick((1, 1, 1 << 20)),
            "commit_interval": pick((0.05, 0.3, 1)),
            "session_timeout": pick((1, 3)),
            "shutdown_timeout": pick((0, 0.1, 5)),
            "dead_letter": DEAD,
        }
        self.metadata_limit = pick((4096, 4096, 100, 48))
        self.page = pick((1, 3, 10_000))
        self.marker_delay = pick((0, 0.01, 0.4))
        self.call_latency = pick((0.005, 0.05, 0.2))
        self.network_latency = pick((0.001, 0.01, 0.05))
        self.disk_latency = pick((0, 0.002, 0.1))
        self.flakiness = pick((0, 0.03, 0.2))
        self.faults = [fault for fault in (*WORKER_FAULTS, *REQUEST_FAULTS, *DISK_FAULTS) if random.random() < 0.5]
        self.faults += [fault for fault in CLUSTER_FAULTS if random.random() < 0.25]
        self.settings["standby_replicas"] = pick((0, 1, 1, 2))
        self.supersede = None
        self.long_wait = 30  # A record is parked at once if its next attempt is further off.
        vary(self, seed)
        substitute(self, seed)

    def __str__(self):
        facts = {name: value for name, value in vars(self).items() if name[0] != "_"}
        del facts["arrivals"], facts["stages"]
        stages = [f"stage {number}: {step}" for number, stage in enumerate(self.stages) for step in stage]
        return "\n".join([str(facts), *stages])

    @property
    def has_zombies(self):
        """Whether a worker or a request can act after its time, which may repeat calls and plain outputs."""
        return bool(set(ZOMBIES) & set(self.faults))

    def topology(self, service):
        topology = Topology(GROUP, **self.settings)
        stream = topology.source(
            SOURCE,
            value=Event,
            order=self.order,
            overflow=self.overflow,
            supersede=self.supersede,
            **self.tenancy.options,
        )
        if not self.stateless:
            stream = stream.filter(lambda event: event.id, name="real")
        for stage in self.stages:
            for step in stage:
                stream = step.build(stream, topology, service)
        return topology

    def _stage(self, number, last):
        random, first = self._random, number == 0
        if self.stateless and random.random() < 0.5:  # The engine has shortcuts for these.
            return [
                *(random.choice((self._call, self._plain))() for _ in range(random.choice((0, 1, 1, 2)))),
                self._sink(),
            ]
        kinds = [self._call, self._call, self._plain, self._batch, self._split, self._sink]
        if not self.stateless:
            kinds += [self._checksum, self._checksum, self._reduce, self._windows, self._alarms]
            kinds += [self._timers, self._timers] if first else []
        steps = [random.choice(kinds)() for _ in range(random.randint(1, 4 - min(number, 2)))]
        if first and self.backfill and self.order == "key" and not self.stateless and random.random() < 0.4:
            self.beside = self._second_input()
            steps.insert(random.randint(0, len(steps)), self.beside)
        if random.random() < 0.08:
            steps.insert(0, GlobalJoin(self._name("global")))
        if not first:  # A key_by that only sinks follow makes no repartition.
            steps.insert(0, self._plain())
        if last:
            return [*steps, self._sink()]
        onward = KeyBy(self._name("by"), random.choice((1, 4, 20)), self._overflow())
        return [*steps, self._windows(onward) if self.backfill and random.random() < 0.25 else onward]

    def _name(self, kind):
        return f"{kind}{next(self._names)}"

    def _overflow(self):
        return self._random.choice(("wait", "wait", "park"))

    def _poison(self):
        return self._random.choice((0, 0, 12))

    def _waits(self):
        return self._random.random() < 0.5

    def _call(self):
        choices = {
            "timeout": 0.5,
            "retry": Retry(5, delay=0.05, on=(Flaky, TimeoutError)),
            "rate": Limit(30, per=1),
            "concurrency": self._random.choice((2, "auto")),
            "breaker": Breaker(2, reset_after=0.2),
        }
        options = {name: value for name, value in choices.items() if self._random.random() < 0.2}
        kind = Call if self.stateless else self._prices.choice((Call, Call, Call, PaidStep, PaidHandler))
        if self._splits.random() < 0.25:
            kind = Parts if kind is Call else PaidParts
        return kind(self._name("call"), self._poison(), options)

    def _plain(self):
        return Plain(self._name("plain"), self._poison())

    def _batch(self):
        return Batch(self._name("batch"), self._poison(), {"size": self._random.choice((2, 10)), "wait": 0.02})

    def _split(self):
        return Split(self._name("split"))

    def _sink(self):
        return Sink(self._name("sink"))

    def _checksum(self):
        return Checksum(self._name("sum"), self._waits(), self._random.choice((None, None, 40, 300)))

    def _reduce(self):
        return Reduce(self._name("reduce"))

    def _timers(self):
        return Timers(self._name("timers"), self._waits())

    def _alarms(self):
        return Alarms(self._name("alarms"), self._waits(), self._random.choice(("event", "wall")))

    def _windows(self, onward=None):
        pick = self._random.choice
        kind = pick((Windows, Windows, Sessions, Sessions if self.disorder else SlidingWindows))
        size, grace = pick((50, 200)), pick((0, 0, 100))
        return kind(self._name("windows"), self._waits(), size, size // pick((1, 2)), grace, onward)

    def _second_input(self):
        if self._random.random() < 0.4:
            return TableJoin(self._name("table"))
        return StreamJoin(
            self._name("join"), self._waits(), self._random.choice((30, 200)), self._random.choice((0, 99))
        )

    def _input(self, length):
        """No two timestamps are equal, so a merge has no ties. An empty event at the end lets time run out."""
        random, at, arrivals = self._random, 0.0, []
        topics = [SOURCE, SOURCE, self.beside.name] if self.beside else [SOURCE]
        table = self.beside.name if isinstance(self.beside, TableJoin) else None
        timestamps = {DAWN + 1000 + 20 * number - random.randint(0, self.disorder): None for number in range(length)}
        for number, timestamp in enumerate(timestamps):
            if not self.backfill and random.random() < 0.2:
                at += random.random()
            topic, key = random.choice(topics), f"k{min(random.randrange(self.keys), random.randrange(self.keys))}"
            event = None if topic == table and random.random() < 0.2 else Event(f"r{number}", number + 1)
            arrivals.append(Arrival(at, topic, murmur2(key.encode()) % self.partitions, key, event, timestamp))
        for topic in () if self.stateless else sorted(set(topics) - {table}):
            for partition in range(self.partitions):
                key = next(key for key in map("end{}".format, count()) if self._home(key) == partition)
                arrivals.append(Arrival(at, topic, partition, key, Event(""), DUSK))
        return arrivals

    def _home(self, key):
        return murmur2(key.encode()) % self.partitions
