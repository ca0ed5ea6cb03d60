"""Sends an item down each branch of a stream that is used several times."""

from asyncstreams._codecs import detached
from asyncstreams._core.job import Item, Job, Operator
from asyncstreams._operators.sinks import Sink


class Fan(Operator):
    """Stands where one stream is used several times. A branch may change its value, so it gets its own."""

    def __init__(self, index: int, targets: list[Operator]) -> None:
        super().__init__("fan-out", index, "stop")
        # Sinks only read, so they can share the original. If there are none, the last branch gets it.
        sharing = [target for target in targets if isinstance(target, Sink)] or targets[-1:]
        self._branches = [(target, target not in sharing) for target in targets]

    def apply(self, job: Job, item: Item) -> Operator | None:
        for target, copies in self._branches:
            job.fork(target, item.child(detached(item.value) if copies else item.value, b""))
        return None
