"""Which jobs some selectors stand for."""

from collections.abc import Iterable

from asyncstreams._core.job import Job, Operator
from asyncstreams._formats.controls import Selector


class Selection:
    def __init__(self, selectors: Iterable[Selector] = ()) -> None:
        selectors = list(selectors)
        self.is_empty = not selectors
        self.whole_app = any(each.kind == "app" for each in selectors)
        self.keys = {key for each in selectors for key in each.keys}
        self.tenants = {each.name for each in selectors if each.kind == "tenant"}
        self.steps = {each.name for each in selectors if each.kind == "step"}
        self.topics = {each.name for each in selectors if each.kind == "topic"}

    def singles_out(self, job: Job) -> bool:
        """Whether it has the job's key or tenant."""
        return job.key in self.keys or job.tenant_name in self.tenants

    def has_record(self, job: Job) -> bool:
        """Whether it has the job at every step. A timer belongs to no topic."""
        return (
            self.whole_app or self.singles_out(job) or (job.record is not None and job.partition.topic in self.topics)
        )

    def has(self, job: Job, operator: Operator) -> bool:
        return operator.name in self.steps or self.has_record(job)
