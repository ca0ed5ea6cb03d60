"""An app that counts in windows, for either version to run."""

import os

from asyncstreams import Topology, Tumbling


def counting(group, grace):
    topology = Topology(group, until_caught_up=True, commit_interval=0.1)
    counts = topology.source(f"{group}-in").window(Tumbling(10, grace)).count(name="n")
    counts.final().map(lambda window: [window.start.second, window.value]).sink(f"{group}-out")
    return topology


topology = counting(os.environ.get("TEST_GROUP", "graced"), grace=0)
