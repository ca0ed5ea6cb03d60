"""Runs a stateful exactly-once app on a Kafka cluster of its own, under faults, and checks every record."""

import argparse
import dataclasses
import random
import shutil
import sys

from tests.chaos.storm import BROKER_SETTINGS, Options, Storm
from tests.support.checkers import Broken
from tests.support.kafka import Cluster
from tests.support.long_runs import begin, flag, require_positive


def parse():
    parser = argparse.ArgumentParser("python -m tests.chaos", description=__doc__)
    for name, default in dataclasses.asdict(Options(seed=random.randrange(1 << 30))).items():
        about = "picks the faults; random by default" if name == "seed" else f"default: {default}"
        parser.add_argument(flag(name), type=int, default=default, help=about)
    parser.add_argument("--keep", action="store_true", help="keep the logs of a run that passes too")
    given = vars(parser.parse_args())
    keep = given.pop("keep")
    require_positive(parser, given, [name for name in given if name not in ("seed", "standbys", "delay_ms")])
    return Options(**given), keep


def main():
    options, keep = parse()
    directory, say = begin("chaos")
    say(f"{options} in {directory}")
    with Cluster(directory / "kafka", options.nodes, BROKER_SETTINGS, separable=True) as cluster:
        storm = Storm(options, cluster, directory, say)
        try:
            storm.run()
        except (Broken, TimeoutError) as error:
            say(f"FAILED: {error}\nThe logs are in {directory}. --seed {options.seed} deals the same faults again.")
            return 1
    dealt = ", ".join(f"{count} {fault}" for fault, count in sorted(storm.dealt.items()))
    say(f"Passed: {options.records:,} records through {storm.dealt.total()} faults ({dealt}).")
    if not keep:
        shutil.rmtree(directory)
    return 0


if __name__ == "__main__":
    sys.exit(main())
