"""Runs the same random inputs through Kafka Streams and through asyncstreams, and compares the results.

    python -m tests.kafka_streams

It needs Java 17 and Maven, and exits 1 if the two differ in any way that differences.py does not account for.
"""

import argparse
import asyncio
import logging
import sys
from collections import Counter, defaultdict
from itertools import product

from tests.kafka_streams import cases
from tests.kafka_streams.differences import DIFFERENCES, modelled

KINDS = (*cases.WINDOWS, *cases.STREAM_JOINS, *cases.TABLE_JOINS)
UNEXPLAINED = "UNEXPLAINED"


def judge(case, ours, theirs):
    if ours == theirs:
        return "equal"
    for difference in DIFFERENCES.get(case.kind, ()):
        if ours == modelled(case) and difference(case, ours, theirs):
            return difference.__name__
    print(f"{case}\n  only here: {list(ours - theirs)}\n  only in Kafka Streams: {list(theirs - ours)}")
    return UNEXPLAINED


def main():
    parser = argparse.ArgumentParser(description="Compares windows and joins with those of Kafka Streams.")
    parser.add_argument("--seeds", type=int, default=100, help="cases for each operator and order of input")
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=KINDS)
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)  # Of late records.
    chosen = [cases.random_case(*each) for each in product(arguments.kinds, cases.ORDERS, range(arguments.seeds))]
    verdicts, results = defaultdict(Counter), 0
    for case, theirs in zip(chosen, cases.run_kafka_streams(chosen), strict=True):
        verdicts[case.kind, case.order][judge(case, asyncio.run(cases.run_asyncstreams(case)), theirs)] += 1
        results += theirs.total()
    for (kind, order), counts in verdicts.items():
        print(f"{kind:12} {order:13}", ", ".join(f"{count} {verdict}" for verdict, count in counts.most_common()))
    total = sum(verdicts.values(), Counter())
    print(f"{len(chosen)} cases, {results} results: {total['equal']} equal, {total[UNEXPLAINED]} unexplained")
    return 1 if total[UNEXPLAINED] or not results else 0


if __name__ == "__main__":
    sys.exit(main())
