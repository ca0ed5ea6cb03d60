"""Finds a key's unfinished records in a task, in memory or parked."""

from collections.abc import Collection
from dataclasses import dataclass

from asyncstreams._core.inputs import InputQueue
from asyncstreams._core.job import Job, Wait
from asyncstreams._formats import names, rows
from asyncstreams._formats.controls import Place
from asyncstreams._operators.conclusion import Conclusion
from asyncstreams._task.driver import TaskDriver


@dataclass(frozen=True)
class Found:
    place: Place
    job: Job | None  # None for a record that is only parked.
    has_more: bool = False  # Whether parked records follow it that were not read.

    @property
    def is_ending(self) -> bool:
        """Whether it has no step left to run."""
        return self.job is not None and (self.job.operator is None or isinstance(self.job.operator, Conclusion))


def place_of(job: Job) -> Place | None:
    if job.letter is not None:
        topic = names.replay(job.task.group, job.partition.topic)
        return Place(topic, job.partition.number, job.letter.offset, job.letter.timestamp)
    return None if job.record is None else Place(*job.partition, job.record.offset, job.record.timestamp)


def has_admitted(queue: InputQueue, end: int) -> bool:
    """Whether every record below `end` has finished, or else has a job or is parked."""
    return queue.tracker.first_needed(queue.next_offset) >= end


def may_hide(unfinished: list[Found], place: Place) -> bool:
    """Whether the record may be among the parked ones that were not read."""
    if not any(each.has_more for each in unfinished):
        return False
    return not any(each.place.partition == place.partition and each.place.offset > place.offset for each in unfinished)


async def unfinished_records(driver: TaskDriver, keys: Collection[bytes], parked: int) -> list[Found]:
    """All that are in memory and the first `parked` of each key's queue, oldest first, as they are on return."""
    while not driver.task.closed:
        queues = {key: await _first_parked(driver, key, keys, parked) for key in keys}
        if all(_pages_of(driver, key, parked) == page for key, (page, _) in queues.items()):
            jobs = [job for job in driver.jobs() if job.key in keys]
            jobs.sort(key=lambda job: (job.waits_for is Wait.LANE, not job.buffered, job.since))
            in_memory = {place: job for job in jobs if (place := place_of(job))}
            stored = [each for _, found in queues.values() for each in found]
            last = {each.place for each in stored if each.has_more}
            found = [Found(place, job, place in last) for place, job in in_memory.items()]
            return found + [each for each in stored if each.place not in in_memory]
    return []


def _pages_of(driver: TaskDriver, key: bytes, most: int) -> tuple[range, bool] | None:
    """The first places in the key's queue, and whether more follow. None if its state is not in the cache."""
    if not (driver.parking and driver.parking.count and driver.state):
        return range(0), False
    if key not in driver.state.cache.keys:
        return None
    if (queue := driver.parking.stored.queue_of(key)) is None:
        return range(0), False
    return range(queue.head, min(queue.tail, queue.head + most)), queue.head + most < queue.tail


async def _first_parked(
    driver: TaskDriver, key: bytes, keys: Collection[bytes], most: int
) -> tuple[tuple[range, bool], list[Found]]:
    """Loads all the `keys` together, so that one does not evict another. A closed task's file is closed too."""
    while (pages := _pages_of(driver, key, most)) is None and driver.state and not driver.task.closed:
        await driver.state.load([key, *keys])
    page, has_more = pages or (range(0), False)
    found = []
    if page and driver.parking and not driver.task.closed:
        for at, row in zip(page, (await driver.parking.stored.read({key: page}))[key], strict=True):
            if row is not None:
                parked = rows.unpack_parked(row[0])
                place = Place(parked.topic, driver.task.number, parked.offset, parked.timestamp)
                found.append(Found(place, None, has_more and at == page[-1]))
    return (page, has_more), found
