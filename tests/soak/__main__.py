"""Runs an app that uses every feature for a long time, under faults. Checks its output, and that nothing leaks."""

import argparse
import random
import shutil
import sys

from tests.chaos.storm import BROKER_SETTINGS
from tests.soak.gauges import SHORTEST
from tests.soak.soak import Soak, SoakOptions
from tests.support.kafka import Cluster
from tests.support.long_runs import begin, flag, require_positive
from tests.support.postgres import find_binaries, running_postgres

FLAGS = {
    "minutes": "how long input is fed",
    "rate": "records a second in the main topic; the others add a third",
    "fault_every": "seconds between faults",
    "commit_interval": "seconds between commits",
    "nodes": "Kafka nodes",
    "partitions": "partitions of each topic",
    "long_wait": "seconds between the attempts of a long retry",
}
# Logs are still compacted many times in an hour, without thousands of segments for a restarted node to open.
CALM_BROKERS = BROKER_SETTINGS | {
    "log.roll.ms": 240_000,
    "log.cleaner.backoff.ms": 15_000,
    "broker.heartbeat.interval.ms": 1000,
    "broker.session.timeout.ms": 5000,
}


def parse():
    parser = argparse.ArgumentParser("python -m tests.soak", description=__doc__)
    for name, about in FLAGS.items():
        default = getattr(SoakOptions, name)
        parser.add_argument(flag(name), type=int, default=default, help=f"{about} ({default})")
    parser.add_argument("--seed", type=int, default=random.randrange(1 << 30), help="picks the faults and the events")
    parser.add_argument("--keep", action="store_true", help="keep the logs and samples of a run that passes too")
    given = vars(parser.parse_args())
    keep = given.pop("keep")
    require_positive(parser, given, FLAGS)
    if given["minutes"] < 2:
        parser.error("--minutes must be at least 2")
    if not find_binaries():
        parser.error("the soak needs PostgreSQL's server")
    return SoakOptions(**given), keep


def main():
    options, keep = parse()
    directory, say = begin("soak")
    say(f"{options} in {directory}")
    outlasts_a_freeze = {"broker.session.timeout.ms": (2 * options.session_timeout + 2) * 1000}
    settings = CALM_BROKERS | (outlasts_a_freeze if options.nodes == 1 else {})
    with (
        running_postgres(find_binaries()) as database,
        Cluster(directory / "kafka", options.nodes, settings, separable=True) as cluster,
    ):
        soak = Soak(options, cluster, database, directory, say)
        soak.run()
    if soak.failed:
        say(f"FAILED: {', '.join(soak.failed)}. The logs and samples are in {directory}.")
        return 1
    flat = "nothing grew" if options.seconds >= SHORTEST else "it was too short to judge growth"
    say(f"Passed: the output is exact after {options.minutes} minutes and {soak.dealt.total()} faults, and {flat}.")
    if not keep:
        shutil.rmtree(directory)
    return 0


if __name__ == "__main__":
    sys.exit(main())
