"""Planted bugs that leave every result right, so that only `Loud` can catch them. It is the last to judge a run."""

import logging
from itertools import count, islice

import pytest

from asyncstreams._broker.protocol import Unavailable
from asyncstreams._observe.observer import Observer
from asyncstreams._observe.status import Verdict
from asyncstreams._task.lifecycle import TaskLifecycle
from tests.simulation.scenario import Scenario
from tests.simulation.world import Failed, simulate


def _all_is_well(self, found):
    return Verdict("none", "Nothing limits this worker.")


def _quit_quietly(self, reason, end=TaskLifecycle.end):
    end(self, reason)
    if isinstance(reason, Unavailable):
        self._context.shutdown.begin()


# What is replaced, with what, what `Loud` says, and the scenarios in which that could show.
BUGS = {
    "a status that overlooks an outage": (
        *(Observer, "_verdict", _all_is_well, "is idle and looks healthy"),
        lambda s: "outage" in s.faults and s.settings["session_timeout"] > 1 and s.workers == 1,
    ),
    "exiting 0 over a transaction with no answer": (
        *(TaskLifecycle, "end", _quit_quietly, "exited 0 with its work undone"),
        lambda s: "lost answer" in s.faults and not s.stateless,
    ),
}


@pytest.mark.parametrize("bug", BUGS)
def test_a_silent_worker_is_caught(bug, monkeypatch, caplog):
    caplog.set_level(logging.CRITICAL)
    owner, name, replacement, complaint, could_show = BUGS[bug]
    with monkeypatch.context() as patches:
        patches.setattr(owner, name, replacement)
        with pytest.raises(Failed, match=f"^Broken: Loud: worker .* {complaint}"):
            for seed in islice((seed for seed in count() if could_show(Scenario(seed))), 100):
                simulate(seed)
    assert simulate(seed).watch.endings
