"""Runs the same random inputs through Kafka Streams and through asyncstreams, and compares the results.

    python -m tests.kafka_streams

It needs Java 17 and Maven, and exits 1 if the two differ in any way that differences.py or tables.py does not
account for.
"""

import argparse
import asyncio
import logging
import sys
from collections import Counter, defaultdict
from itertools import product

from tests.kafka_streams import cases, tables
from tests.kafka_streams.differences import DIFFERENCES, modelled

KINDS = (*cases.KINDS, *tables.KINDS)
UNEXPLAINED = "UNEXPLAINED"


def judge(case, ours, theirs):
    if ours == theirs:
        return "equal"
    for difference in DIFFERENCES.get(case.kind, ()):
        if ours == modelled(case) and difference(case, ours, theirs):
            return difference.__name__
    print(f"{case}\n  only here: {list(ours - theirs)}\n  only in Kafka Streams: {list(theirs - ours)}")
    return UNEXPLAINED


def judge_tables(case, ours, theirs):
    if (found := tables.differences(case, ours, theirs)) is not None:
        return " and ".join(found) or "equal"
    print(f"{case}\n  here: {ours}\n  in Kafka Streams: {theirs}")
    return UNEXPLAINED


def compare(case, results):
    if case.kind in tables.KINDS:
        return judge_tables(case, asyncio.run(tables.run_asyncstreams(case)), tables.parse(results))
    return judge(case, asyncio.run(cases.run_asyncstreams(case)), cases.parse(case, results))


def random_cases(kind, seeds):
    family = tables if kind in tables.KINDS else cases
    return [family.random_case(kind, order, seed) for order, seed in product(family.ORDERS, range(seeds))]


def main():
    parser = argparse.ArgumentParser(description="Compares windows, joins and tables with those of Kafka Streams.")
    parser.add_argument("--seeds", type=int, default=100, help="cases for each operator and order of input")
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=KINDS)
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)  # Of late records.
    chosen = [case for kind in arguments.kinds for case in random_cases(kind, arguments.seeds)]
    verdicts, results = defaultdict(Counter), 0
    for case, theirs in zip(chosen, cases.run_kafka_streams(chosen), strict=True):
        verdicts[case.kind, case.order][compare(case, theirs)] += 1
        results += len(theirs)
    for (kind, order), counts in verdicts.items():
        print(f"{kind:12} {order:13}", ", ".join(f"{count} {verdict}" for verdict, count in counts.most_common()))
    total = sum(verdicts.values(), Counter())
    print(f"{len(chosen)} cases, {results} results: {total['equal']} equal, {total[UNEXPLAINED]} unexplained")
    return 1 if total[UNEXPLAINED] or not results else 0


if __name__ == "__main__":
    sys.exit(main())
