"""Sends an item down each branch of a stream that is used several times."""

from asyncstreams._scheduling.job import Item, Job, Operator


class Fan(Operator):
    """Stands where one stream is used several times."""

    def __init__(self, index: int, targets: list[Operator]) -> None:
        super().__init__("fan-out", index, "stop")
        self._targets = targets

    def apply(self, job: Job, item: Item) -> Operator | None:
        for target in self._targets:
            job.fork(target, item.child(item.value, b""))
        return None
