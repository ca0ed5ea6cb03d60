"""A retry waits as long as its `delay` says."""

from itertools import pairwise

import pytest

from asyncstreams import Retry, Topology
from asyncstreams.testing import Harness


@pytest.mark.parametrize(
    ("options", "waits", "warnings"),
    [
        ({"delay": 300}, [300, 300], 0),
        ({"delay": 300, "max_delay": 900}, [300, 600], 0),
        ({"delay": 20}, [20, 30], 0),
        ({"delay": 300, "max_delay": 60}, [60, 60], 1),
    ],
    ids=str,
)
async def test_only_a_given_max_delay_cuts_the_first_wait_short_and_that_is_warned_of(options, waits, warnings, caplog):
    calls = []

    async def call(value):
        calls.append(harness.now)
        raise ConnectionError

    topology = Topology("patient", on_error="skip")
    topology.source("in").for_each(call, retry=Retry(jitter=0, **options))
    async with Harness(topology) as harness:
        await harness.send("in", 1, key="a")
        await harness.advance(1000)
    assert [(after - before).total_seconds() for before, after in pairwise(calls)] == waits
    assert caplog.text.count("is cut to its max_delay") == warnings
