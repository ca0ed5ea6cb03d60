"""The promise of checkpoints, as a checker.

A checkpointed function returns something that no other call of it does. Whoever is handed that notes a `Receipt`.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tests.support.checkers import Checker, _require


class Receipt(NamedTuple):
    """A checkpoint gave its result to the app, and so claims that it is durable. `step` is that of its `Call`."""

    id: Hashable
    step: str
    result: Hashable
    at: float


@dataclass
class DurableOnce(Checker):
    """A durable call is never repeated, and everyone who asks for it gets the same result.

    With `zombies`, a worker that has lost its task may still make the call. Its result must reach nobody.
    """

    receipts: Sequence[Receipt]
    zombies: bool = False

    def faults(self, history):
        _require(calls=history.calls, receipts=self.receipts)
        earliest = {}
        for receipt in sorted(self.receipts, key=lambda receipt: receipt.at):
            first = earliest.setdefault((receipt.id, receipt.step), receipt)
            if receipt.result != first.result:
                yield f"{receipt} differs from {first}"
        for call in () if self.zombies else history.calls:
            first = earliest.get((call.id, call.step))
            if first and call.started > first.at:
                yield f"{call} repeats a call that was durable at {first.at}"
