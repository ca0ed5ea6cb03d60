"""The counting app for a worker process. The first release runs it too."""

import os

from asyncstreams import Topology

topology = Topology("counting", commit_interval=0.02)
topology.source(os.environ["TEST_SOURCE"], value=int).count(name="counts")
