"""Counts pages in windows behind a key_by. Both releases run it."""

import os
from pathlib import Path

import asyncstreams
from asyncstreams import Topology, Tumbling
from tests.upgrade.release import EXPECTED_HOME

assert Path(asyncstreams.__file__).parents[1] == Path(os.environ[EXPECTED_HOME])

topology = Topology(group := os.environ["TEST_GROUP"])
pages = topology.source(f"{group}-in", value=int, timestamp=lambda at: at).key_by(str, name="by-page", key=str)
windows = pages.window(Tumbling(1))
windows.count(name="views").final().map(lambda window: window.value).sink(f"{group}-out", value=int)
windows.late().sink(f"{group}-late")
