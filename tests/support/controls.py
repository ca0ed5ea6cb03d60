"""The promises of controls, as checkers."""

from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tests.support.checkers import Call, Checker, _require


class Paused(NamedTuple):
    """A pause, from when it was written until it was lifted."""

    began: float
    ended: float
    covers: Callable[[Call], bool]
    running: Collection[Hashable] = ()  # The processes that had started before it.


@dataclass
class NoCallUnderPause(Checker):
    """No call starts under a pause. A process that was running has `grace` seconds to hear of it, and others none."""

    pauses: Sequence[Paused]
    grace: float = 1

    def faults(self, history):
        _require(calls=history.calls, pauses=self.pauses)
        for pause in self.pauses:
            for call in filter(pause.covers, history.calls):
                if pause.began + (self.grace if call.process in pause.running else 0) < call.started < pause.ended:
                    yield f"{call} started under a pause from {pause.began} to {pause.ended}"


class Asked(NamedTuple):
    """A skip. Its `reason` is in the dead letter."""

    reason: str
    among: Collection[Hashable]  # The ids of the key's records that had been produced by then.
    stuck: Hashable = None  # The one that it must take, if that could not finish by itself.


@dataclass
class SkipsOne(Checker):
    """A skip takes one record, once. `letters` are pairs of a reason and an id, which may repeat if `repeats`."""

    skips: Sequence[Asked]
    letters: Sequence[tuple[str, Hashable]]
    repeats: bool = False

    def faults(self, history):
        _require(skips=self.skips)
        taken = defaultdict(list)
        for reason, id in dict.fromkeys(self.letters) if self.repeats else self.letters:
            taken[reason].append(id)
        for skip in self.skips:
            ids = taken.pop(skip.reason, [])
            if len(ids) > 1 or not set(ids) <= set(skip.among):
                yield f"skip {skip.reason} took {ids}, and could take one of {list(skip.among)}"
            elif skip.stuck is not None and ids != [skip.stuck]:
                yield f"skip {skip.reason} took {ids}, and not {skip.stuck!r}"
        for reason, ids in taken.items():
            yield f"{ids} were skipped for {reason}, which nobody asked for"
