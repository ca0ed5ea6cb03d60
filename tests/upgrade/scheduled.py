"""An app whose calls fail until a file exists, for either version to run."""

import os
import time
from pathlib import Path

from asyncstreams import Retry, Topology

DELAY = 4


def scheduled(group, directory, **options):
    async def deliver(record, ctx):
        with open(directory / "tries", "a") as tries:
            print(record.value, ctx.attempt, time.time(), file=tries)
        if not (directory / "released").exists():
            raise OSError("down")
        ctx.emit([record.value])

    topology = Topology(group)
    stream = topology.source(f"{group}-in", value=int, overflow="park", **options)
    retry = Retry(None, delay=DELAY, max_delay=DELAY, jitter=0)
    stream.process(deliver, name="deliver", retry=retry).sink(f"{group}-out")
    return topology


topology = scheduled(os.environ.get("TEST_GROUP", "scheduled"), Path(os.environ.get("TEST_DIRECTORY", ".")))
