"""Ends a record that is not to run any further."""

from collections.abc import Callable

from asyncstreams._core.job import Item, Job, Operator


class Conclusion(Operator):
    """Stands in for all the steps that a job had left. `conclude` returns None, or `SUSPENDED` as `give_up` may."""

    def __init__(self, job: Job, conclude: Callable[[Job], Operator | None]) -> None:
        super().__init__("" if job.operator is None else job.operator.name, 1 << 30, "stop")
        self._conclude = conclude

    def apply(self, job: Job, item: Item) -> Operator | None:
        return self._conclude(job)
