"""Runs a range of seeds, or replays one. A range is mostly topologies of streams, with some of tables."""

import argparse
import asyncio
import logging
import sys
from contextlib import suppress

from asyncstreams._testing.virtual_time import START
from tests.simulation.oracle import TableWorld
from tests.simulation.service import PROCESS
from tests.simulation.sweep import mixed, sweep
from tests.simulation.world import World, simulate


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


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.simulation", description=__doc__)
    parser.add_argument("--seed", type=int, help="replay this seed, with its log")
    parser.add_argument("--requests", action="store_true", help="log each request of the replay too")
    parser.add_argument("--seeds", type=int, default=1000, help="how many seeds to run")
    parser.add_argument("--first", type=int, default=0, help="the first of them")
    parser.add_argument("--processes", type=int, default=1, help="how many to run at once")
    only = parser.add_mutually_exclusive_group().add_argument
    only("--streams", dest="kind", action="store_const", const=World, help="only the topologies of streams")
    only("--tables", dest="kind", action="store_const", const=TableWorld, help="only the topologies of tables")
    arguments = parser.parse_args()
    seeds = range(arguments.first, arguments.first + arguments.seeds)
    if arguments.seed is not None:
        replay(arguments.seed, arguments.kind or World, arguments.requests)
    elif not sweep(seeds, lambda seed: arguments.kind or mixed(seed), arguments.processes):
        sys.exit(1)


if __name__ == "__main__":
    main()
