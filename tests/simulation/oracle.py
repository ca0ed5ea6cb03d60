"""Seeded topologies of tables go through the same storm as the streams, and must end as SQLite says."""

import json
import sqlite3
from contextlib import closing, suppress
from itertools import count

from asyncstreams import NotLocal, Topology
from tests.simulation import relations
from tests.simulation.model import DAWN
from tests.simulation.scenario import GROUP, SOURCE, Arrival, Scenario
from tests.simulation.world import World
from tests.support.checkers import History, Loud
from tests.support.tables import DeletedOnce, EqualToSql, WholeScan


class TableScenario(Scenario):
    """It takes the workers, limits and faults of the seed's scenario of streams."""

    def __init__(self, seed):
        super().__init__(seed)
        random = self._random
        self.stages, self.beside, self.supersede = [], None, None
        self.keys = random.choice((2, 4, 12))
        self._relations = []
        self._tables = {}
        for _ in range(random.choice((1, 2, 2, 3))):
            self._add([kind for kind in relations.KINDS if not kind.inputs])
        for _ in range(random.choice((1, 2, 3, 5))):
            self._add([kind for kind in relations.KINDS if kind.inputs])
        self.arrivals = self._changes(random.choice((12, 30, 60)))

    def __str__(self):
        return "\n".join([super().__str__(), *map(str, self.relations)])

    @property
    def relations(self):
        return self._relations

    @property
    def topics(self):
        return [relation.name for relation in self.relations if not relation.inputs]

    def has(self, *kinds):
        return any(type(relation).__name__ in kinds for relation in self.relations)

    def table(self, relation):
        """Its `Table` in the topology that was built last."""
        return self._tables[relation.name]

    def topology(self, service):
        """Every third table has no sink, since an operator takes another way when its `changes()` are not used."""
        topology = Topology(GROUP, **self.settings)
        for at, relation in enumerate(self.relations, 1):
            sources = [self._tables[name] for name in relation.sources]
            self._tables[relation.name] = table = relation.build(topology, service, *sources)
            if at % 3 or relation is self.relations[-1]:
                table.changes().sink(f"{relation.name}-out")
        return topology

    def _add(self, kinds):
        """What expires depends on the order of the inputs, which only a backfill fixes."""
        random = self._random
        kind = random.choice([kind for kind in kinds if self.backfill or kind is not relations.Expiring])
        weights = range(1, len(self.relations) + 1)
        sources = random.choices(self.relations, weights, k=kind.inputs) if kind.inputs else []
        self.relations.append(kind(self._name("t") if self.relations else SOURCE, sources, random, self.keys))

    def _changes(self, length):
        """A tombstone in each partition of an expiring table brings its time to the end."""
        random, at, arrivals = self._random, 0.0, []
        for serial in range(length):
            if not self.backfill and random.random() < 0.2:
                at += random.random()
            topic, key = random.choice(self.topics), str(random.randrange(self.keys))
            value = None if random.random() < 0.25 else random.randrange(20)
            burst = 2 * relations.TTL if self.backfill and serial >= 0.7 * length else 0
            shuffled = 100 * random.randrange(8) if self._kind_of(topic) is relations.TopicWithHistory else 0
            arrivals.append(Arrival(at, topic, self._home(key), key, value, DAWN + burst + serial + shuffled))
        for topic in (topic for topic in self.topics if self._kind_of(topic) is relations.Expiring):
            for partition in range(self.partitions):
                key = next(key for key in map(str, count(self.keys)) if self._home(key) == partition)
                arrivals.append(Arrival(at, topic, partition, key, None, DAWN + 2 * relations.TTL + 1000))
        return arrivals

    def _kind_of(self, topic):
        return next(type(relation) for relation in self.relations if relation.name == topic)


class NoOperator:
    is_pausing = False

    def __init__(self, world, seed):
        pass

    async def work(self):
        pass


class TableWorld(World):
    subject = "tables"
    flag = " --tables"
    scenario_of = TableScenario
    operator_of = NoOperator

    def create_sources(self):
        for topic in self.scenario.topics:
            self.create_source(topic)

    async def read_states(self):
        states = {relation.name: {} for relation in self.scenario.relations}
        for relation in self.scenario.relations:
            for key, process in ((key, process) for key in range(self.scenario.keys) for process in self.processes()):
                with suppress(NotLocal):
                    value = await process.launch.app.get(self.scenario.table(relation), key)
                    states[relation.name][key] = json.loads(json.dumps(value))
        self.scans = {relation.name: await self._scan(relation) for relation in self.scenario.relations}
        return states

    async def _scan(self, relation):
        scans = [process.launch.app.scan(self.scenario.table(relation)) for process in self.processes()]
        return [(key, json.loads(json.dumps(value))) for scan in scans async for key, value in scan]

    def judge(self):
        queried, checkers = query(self.scenario), [Loud()]
        for relation in self.scenario.relations:
            name = relation.name
            checkers.append(EqualToSql(name, queried[name], self.final_states[name]))
            checkers.append(WholeScan(name, self.final_states[name], self.scans[name]))
            if (sink := f"{name}-out") in self.plan.sinks:
                changes = self.written(sink)
                checkers.append(EqualToSql(sink, queried[name], dict(changes)))
                checkers += [DeletedOnce(sink, changes)] if relation.deletes_once else []
                if all(f"{source}-out" in self.plan.sinks for source in relation.sources):
                    checkers += relation.checkers(changes, *(self.written(f"{each}-out") for each in relation.sources))
        History(endings=self.watch.endings).check(*checkers)

    def written(self, topic):
        records = (record for _, record, _ in self.ledger.topic(topic))
        return [(int(record.key), record.value and json.loads(record.value)) for record in records]


def query(scenario):
    """The rows of each relation, by its name."""
    rows = {}
    log = [(each.topic, int(each.key), each.event, each.timestamp) for each in scenario.arrivals]
    with closing(sqlite3.connect(":memory:")) as database:
        database.execute("CREATE TABLE log (seq INTEGER PRIMARY KEY, topic, k, n, ts)")
        database.executemany("INSERT INTO log (topic, k, n, ts) VALUES (?, ?, ?, ?)", log)
        for relation in scenario.relations:
            select = relation.sql(*(f'"{name}"' for name in relation.sources))
            database.execute(f'CREATE TABLE "{relation.name}" AS {select}')
            found = database.execute(f'SELECT k, v FROM "{relation.name}"')
            rows[relation.name] = {key: json.loads(value) for key, value in found}
    return rows
