"""Each way to make a table, both with this library and in SQL. To add one, subclass `Relation` and list it in `KINDS`.

Every key is a small int, so any table joins any other. A view has the key `k`, the value `v` as JSON, and `n`, which
is `number(value)`. Functions look at that number alone, so any relation can follow any other.

The SQL table `log` has every input record: `topic`, `k`, `n` (null for a tombstone), `ts`, and `seq` for their order.
"""

from asyncstreams import Retry
from tests.simulation.service import Flaky
from tests.support.tables import TrueToReference

TTL = 20_000  # Milliseconds, as all times here.
_ABSENT = 7  # The number of a pair's missing side.
_MODULUS = 101


def number(value) -> int:
    if isinstance(value, tuple | list):
        return (3 * number(value[0]) + number(value[1])) % _MODULUS
    return _ABSENT if value is None else value


def numbers(select):
    """A view of ints, from a query that gives `k` and `n`."""
    return f"SELECT k, json_quote(n) AS v, n FROM ({select})"


def pairs(key, joined):
    """A view of pairs, from the tables `a` and `b` in the clause `joined`."""
    pair_number = f"(3 * coalesce(a.n, {_ABSENT}) + coalesce(b.n, {_ABSENT})) % {_MODULUS}"
    return f"SELECT {key} AS k, json_array(json(a.v), json(b.v)) AS v, {pair_number} AS n FROM {joined}"


class Relation:
    inputs = 1  # How many relations it is made of. One with none reads the topic of its name.
    deletes_once = True

    def __init__(self, name, sources, random, keys):
        self.name = name
        self.sources = [source.name for source in sources]
        self.keys = keys  # Every key is below this.
        self.choose(random)

    def __str__(self):
        return f"{type(self).__name__} {vars(self)}"

    def choose(self, random):
        """Picks its options."""

    def build(self, topology, service, *tables):
        raise NotImplementedError

    def sql(self, *views):
        raise NotImplementedError

    def checkers(self, changes, *of_sources):
        """Any further ones, given its `changes()` and those of its sources."""
        return []


def _latest(topic, order="seq", after=0):
    rows = f"SELECT k, n, ts, max({order}) FROM log WHERE topic = '{topic}' GROUP BY k"
    return numbers(f"SELECT k, n FROM ({rows}) WHERE n IS NOT NULL AND ts > {after}")


def _delayed(stream, name, service):
    async def call(value):
        await service.call(name, None, None)

    return stream.for_each(call, name=f"{name}-call", retry=Retry(None, delay=0.05, on=Flaky))


class Topic(Relation):
    inputs = 0
    deletes_once = False

    def build(self, topology, service):
        return topology.table(self.name, key=int, value=int)

    def sql(self):
        return _latest(self.name)


class TopicWithHistory(Relation):
    """Its updates come out of order, and the one with the latest timestamp holds."""

    inputs = 0

    def build(self, topology, service):
        return topology.table(self.name, key=int, value=int, history=TTL / 1000)

    def sql(self):
        return _latest(self.name, order="ts")


class Expiring(Relation):
    """Input comes in two bursts that are further apart than the ttl, so only the second is left in the end."""

    inputs = 0

    def choose(self, random):
        self.from_stream = random.random() < 0.5

    def build(self, topology, service):
        if not self.from_stream:
            return topology.table(self.name, key=int, value=int, ttl=TTL / 1000)
        stream = topology.source(self.name, key=int, value=int | None)
        return _delayed(stream, self.name, service).to_table(name=self.name, ttl=TTL / 1000)

    def sql(self):
        return _latest(self.name, after=f"(SELECT max(ts) FROM log) - {TTL}")


class Feed(Relation):
    inputs = 0

    def choose(self, random):
        self.overflow = random.choice(("wait", "park"))

    def build(self, topology, service):
        stream = topology.source(self.name, key=int, value=int | None, overflow=self.overflow)
        return _delayed(stream, self.name, service).to_table(name=self.name)

    def sql(self):
        return _latest(self.name)


class RecordCount(Relation):
    inputs = 0

    def build(self, topology, service):
        return topology.source(self.name, key=int, value=int | None).count(name=self.name)

    def sql(self):
        return numbers(f"SELECT k, count(*) AS n FROM log WHERE topic = '{self.name}' GROUP BY k")


class Map(Relation):
    def build(self, topology, service, table):
        return table.map(lambda value: number(value) * 5 % 17, name=self.name, value=int)

    def sql(self, view):
        return numbers(f"SELECT k, n * 5 % 17 AS n FROM {view}")


class Filter(Relation):
    def choose(self, random):
        self.divisor = random.choice((2, 3))

    def build(self, topology, service, table):
        return table.filter(lambda value: number(value) % self.divisor, name=self.name)

    def sql(self, view):
        return f"SELECT * FROM {view} WHERE n % {self.divisor}"


class AsyncCopy(Relation):
    """Leaves the tables for a stream with a call in it, and perhaps a repartition that moves each key on by one."""

    def choose(self, random):
        self.shift = random.choice((0, 0, 1))

    def build(self, topology, service, table):
        def with_key(record) -> tuple[int, int | None]:
            return (record.key + self.shift) % self.keys, None if record.value is None else number(record.value)

        stream = _delayed(table.changes(), self.name, service).records().map(with_key)
        if self.shift:
            stream = stream.key_by(lambda pair: pair[0], name=f"{self.name}-moved", key=int)
        return stream.map(lambda pair: pair[1]).to_table(name=self.name, value=int)

    def sql(self, view):
        return numbers(f"SELECT (k + {self.shift}) % {self.keys} AS k, n FROM {view}")


class Join(Relation):
    inputs = 2

    def choose(self, random):
        self.kind = random.choice(("join", "left_join", "outer_join"))

    def build(self, topology, service, left, right):
        return getattr(left, self.kind)(right, name=self.name)

    def sql(self, left, right):
        matched = f"{left} a {'' if self.kind == 'join' else 'LEFT'} JOIN {right} b ON a.k = b.k"
        unmatched = f"{right} b LEFT JOIN {left} a ON a.k = b.k WHERE a.k IS NULL"
        return pairs("a.k", matched) + (f" UNION ALL {pairs('b.k', unmatched)}" if self.kind == "outer_join" else "")


class ForeignJoin(Relation):
    """Every fifth number refers to nothing. With few references, one right-hand row has many dependants."""

    inputs = 2

    def choose(self, random):
        self.kind = random.choice(("join", "left_join"))
        self.references = min(self.keys, random.choice((1, 2, 3, 30)))

    def build(self, topology, service, left, right):
        return getattr(left, self.kind)(right, on=self._reference, name=self.name)

    def checkers(self, changes, left, right):
        return [TrueToReference(self.name, changes, left, right, self._reference)]

    def _reference(self, value):
        return number(value) % self.references if number(value) % 5 else None

    def sql(self, left, right):
        kind = "" if self.kind == "join" else "LEFT"
        return pairs("a.k", f"{left} a {kind} JOIN {right} b ON a.n % 5 AND a.n % {self.references} = b.k")


class Regroup(Relation):
    """Every fifth number is in no group."""

    def choose(self, random):
        self.groups = min(self.keys, random.choice((1, 2, 4, 30)))
        self.counts = random.random() < 0.4

    def build(self, topology, service, table):
        def group(value) -> int | None:
            return number(value) % self.groups if number(value) % 5 else None

        grouped = table.group_by(group, name=f"{self.name}-groups")
        if self.counts:
            return grouped.count(name=self.name)
        return grouped.aggregate(
            int, lambda total, value: total + number(value), lambda total, value: total - number(value), name=self.name
        )

    def sql(self, view):
        total = "count(*)" if self.counts else "sum(a.n)"
        return numbers(f"SELECT a.n % {self.groups} AS k, {total} AS n FROM {view} a WHERE a.n % 5 GROUP BY 1")


# Each is picked as often as it is listed.
KINDS = [
    *(Topic, Topic, Feed, Feed, RecordCount, TopicWithHistory, Expiring),
    *(Map, Filter, AsyncCopy, Join, Join, ForeignJoin, ForeignJoin, Regroup, Regroup),
]
