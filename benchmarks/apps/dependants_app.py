"""Joins orders with customers by foreign key. Both come in one topic, where a customer's key starts with `c`.

An order's value is its customer's number, and a customer's is a version. Each pair is written as that version.
"""

import os

from asyncstreams import Record, Stream, Topology

topology = Topology("dependants")
records = topology.source(os.environ["BENCH_SOURCE"], value=int).records()


def values_of(initial: str) -> Stream[str, int]:
    def value(record: Record[str, int]) -> int:
        return record.value

    return records.filter(lambda record: record.key.startswith(initial)).map(value)


customers = values_of("c").to_table(name="customers")
pairs = values_of("o").to_table(name="orders").join(customers, on=lambda number: f"c{number}", name="pairs")
pairs.changes().map(lambda pair: pair[1]).sink(os.environ["BENCH_SINK"], value=int)
