"""Runs a range of seeds, or replays one. Each seed gives a topology of streams, and one of tables."""

import argparse
import asyncio
import gc
import logging
import sys
import time
from collections import Counter
from contextlib import suppress

from asyncstreams._testing.virtual_time import START
from tests.simulation.oracle import TableWorld
from tests.simulation.service import PROCESS
from tests.simulation.world import Failed, World, simulate


def _with_time_and_process(record):
    record.when, record.who = 0, getattr(PROCESS.get(None), "name", "")
    with suppress(RuntimeError):
        record.when = asyncio.get_running_loop().time() - START
    return True


def replay(seed, kind, requests):
    level = logging.DEBUG if requests else logging.INFO
    logging.basicConfig(level=level, format="%(when)9.4f %(who)-5s %(message)s", stream=sys.stdout)
    logging.root.handlers[0].addFilter(_with_time_and_process)
    print(kind.scenario_of(seed))
    print(f"Seed {seed} is clean. Its trace is {simulate(seed, kind).digest:08x}.")


def sweep(seeds, kinds):
    logging.disable()
    gc.freeze()
    gc.set_threshold(50_000)
    counts, failures, began = Counter(), 0, time.process_time()
    for done, seed in enumerate(seeds, 1):
        for kind in kinds:
            try:
                counts += simulate(seed, kind).counts
            except Failed as failure:
                failures += 1
                print(failure, flush=True)
        if done % 250 == 0 or done == len(seeds):
            cost = 1000 * (time.process_time() - began) / done
            print(f"{done} seeds, {failures} failed, {cost:.0f} ms of CPU each", flush=True)
    print(", ".join(f"{what}: {count}" for what, count in sorted(counts.items())))
    return failures


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.simulation", description=__doc__)
    parser.add_argument("--seed", type=int, help="replay this seed, with its log")
    parser.add_argument("--requests", action="store_true", help="log each request of the replay too")
    parser.add_argument("--seeds", type=int, default=1000, help="how many seeds to run")
    parser.add_argument("--first", type=int, default=0, help="the first of them")
    only = parser.add_mutually_exclusive_group().add_argument
    only("--streams", dest="kinds", action="store_const", const=[World], help="only the topologies of streams")
    only("--tables", dest="kinds", action="store_const", const=[TableWorld], help="only the topologies of tables")
    arguments = parser.parse_args()
    kinds = arguments.kinds or [World, TableWorld]
    if arguments.seed is not None:
        replay(arguments.seed, kinds[0], arguments.requests)
    elif sweep(range(arguments.first, arguments.first + arguments.seeds), kinds):
        sys.exit(1)


if __name__ == "__main__":
    main()
