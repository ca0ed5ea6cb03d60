"""Event time for one task: which input goes next, and the stamp that each record gets.

Time moves here and nowhere else, as records are admitted and in the order of their offsets. A job carries what it
was told, so it gives the same result whenever it runs. Commits store the stamps of unfinished records, and after a
crash those go first, with the stamps that they had.
"""

from typing import Final

from asyncstreams._api.durations import MIN_TIME
from asyncstreams._core.inputs import InputQueue
from asyncstreams._core.job import Job
from asyncstreams._core.stream_time import Mark, StreamTime, channel
from asyncstreams._formats.progress import Period, Progress
from asyncstreams._formats.stamps import BEHIND, IDLE

_MOST_NEWS: Final = 64


class News:
    """Watermarks from the commits upstream. They stand after `ends` in the repartitioned inputs."""

    def __init__(self, marks: dict[int, Mark], ends: list[int]) -> None:
        self.marks = marks
        self.ends = ends
        self.time = max([time for time, _, _ in marks.values()])
        self.claims_idle = IDLE in [state for _, state, _ in marks.values()]


class EventTime:
    def __init__(self, queues: list[InputQueue]) -> None:
        self.inputs = [queue for queue in queues if not queue.replays]
        self.streams = [queue for queue in self.inputs if queue.is_ordinary and not queue.is_table]
        self.repartitions = [queue for queue in self.inputs if queue.is_repartition]
        self.queues = sorted(queues, key=lambda queue: not queue.is_table)  # Tables win ties.
        self.recovering = any(queue.recovering for queue in queues)
        self.must_check_upstream = False
        # A table that is only looked up does not move time. It has a greatest timestamp of its own.
        self._table_highs = {queue: queue.tracker.recovered.high for queue in self.inputs if not queue.moves_time}
        # An input whose offset was reset has no time, and takes the task's back with it.
        saved = [queue.tracker.recovered for queue in self.inputs if queue.moves_time]
        self.clock = StreamTime(
            min([each.time for each in saved], default=MIN_TIME),
            min([each.high for each in saved], default=MIN_TIME),
            self.inputs[0].tracker.recovered.upstream,
        )
        self.periods: list[Period] = []  # Of other graces, which every commit must hold.
        self._seen = self.clock.time  # How far the repartitioned inputs have shown event time to be.
        self._news: list[News] = []  # Oldest first.
        self._vouching_for: News | None = None

    def expect(self, channels: list[int]) -> None:
        """Sets who writes to the repartitioned inputs."""
        self.clock.expect(channels)
        self.must_check_upstream = self.clock.any_idle

    def news_among(self, marks: dict[int, Mark]) -> dict[int, Mark]:
        """Those that say something else than what the task has heard, unless they are waiting already."""
        news: dict[int, Mark] = {}
        for origin, known in self.clock.marks.items():
            mark = marks.get(origin)
            if mark is not None and (mark[0] > known[0] or mark[1] != known[1] or mark[2] != known[2]):
                news[origin] = mark
        return {} if self._news and self._news[-1].marks == news else news

    def expect_news(self, marks: dict[int, Mark], ends: list[int]) -> None:
        """Later news says all that earlier news does, so under a long backlog half of it can go."""
        if len(self._news) >= _MOST_NEWS:
            self._news = self._news[::2]
        self._news.append(News(marks, ends))

    def vouch(self, ends: dict[int, int]) -> None:
        """Takes how far each upstream task must have read to be idle, and then the news that waited for that."""
        self.clock.vouch(ends)
        if self._vouching_for is not None:
            self.clock.hear_all(self._vouching_for.marks)
            self._vouching_for = None

    def opened(self, queue: InputQueue) -> None:
        """Takes note of an internal topic's next record. It goes by its stamp, and a replayed one goes first."""
        if queue.watermark is not None:
            queue.head_time = queue.watermark.time
        elif queue.head is not None:
            queue.head_time = MIN_TIME if queue.replays else queue.head.stamp
        self._seen = max(self._seen, queue.head_time)

    def choose(self) -> InputQueue | None:
        """The input whose open record is next, or None if that cannot be told yet."""
        if self.recovering:
            return self._choose_recovered()
        best: InputQueue | None = None
        for queue in self.queues:
            if not queue.is_open:
                if queue.lagging and not queue.replays:
                    return None
            elif best is None or queue.head_time < best.head_time:
                best = queue
        if self._news:
            self._take_news(admits=best is not None)
        return self._with_upstream(best) if self.clock.marks else best

    def precedes(self, table: str) -> bool:
        unread = [queue for queue, high in self._table_highs.items() if high == MIN_TIME]
        return any(queue.origin.topic == table and queue.is_open for queue in unread)

    def hear(self, queue: InputQueue) -> None:
        if (mark := queue.watermark) is not None:
            self.clock.hear(channel(mark.origin, queue.origin.topic), mark.time, mark.state, mark.read)

    def stamp(self, queue: InputQueue, job: Job) -> bool:
        """Moves time on by a record that is being admitted, and tells the job. False if it was stamped before."""
        clock = self.clock
        if self.recovering and (saved := queue.tracker.recovered.stamps.get(job.entry)) is not None:
            job.time, job.stamp = saved
            return False
        if not queue.is_ordinary:
            if job.leads:
                clock.hear(channel(queue.head_origin, queue.origin.topic), job.stamp)
            job.stamp = max(job.stamp, clock.time)
        elif queue.moves_time:
            job.stamp = clock.observe(queue.head_time)
        else:
            self._table_highs[queue] = high = max(self._table_highs[queue], queue.head_time)
            job.stamp = max(high, clock.time)
        job.time = clock.time
        job.current = queue.is_table and clock.upstream == IDLE
        return True

    def save(self, queue: InputQueue, progress: Progress) -> None:
        stamped = {offset: (job.time, job.stamp) for offset, job in queue.tracker.unfinished.items()}
        progress.stamps = stamped | progress.stamps
        progress.periods = self.periods
        progress.time = self.clock.time
        progress.high = self._table_highs.get(queue, self.clock.high)
        if queue is self.inputs[0]:
            progress.upstream = dict(self.clock.marks)

    def _choose_recovered(self) -> InputQueue | None:
        """Records that were unfinished go first, in the order of the times and stamps that they had.

        Their own timestamps do not tell that order, since the records that held them back may have finished.
        """
        queues = [queue for queue in self.queues if queue.recovering]
        if not all(queue.is_open for queue in queues):
            return None
        return min(queues, key=_saved_stamp)

    def _take_news(self, admits: bool) -> None:
        """Like a watermark in the log, the latest news that the task has reached lets earlier sources go first."""
        reached = 0
        while reached < len(self._news) and self._has_reached(self._news[reached]):
            reached += 1
        if not reached:
            return
        self._seen = max(self._seen, self._news[reached - 1].time)
        heads = [queue.head_time for queue in self.queues if queue.is_open and not queue.is_repartition]
        while reached and heads and min(heads) <= self._news[reached - 1].time:
            reached -= 1
        if not reached:
            return
        news = self._news[reached - 1]
        del self._news[:reached]
        if admits and not (news.claims_idle or self.clock.any_idle):
            self.clock.hear_all(news.marks)
        else:  # The task also looks at its timers again after a check.
            self._vouching_for = news
            self.must_check_upstream = True

    def _has_reached(self, news: News) -> bool:
        return all(queue.next_offset >= news.ends[at] for at, queue in enumerate(self.repartitions))

    def _with_upstream(self, best: InputQueue | None) -> InputQueue | None:
        """Checks who is idle before news is believed, and keeps a source in step with a repartition that lags."""
        if best is not None and best.next_offset >= best.vouched_to:
            claims_idle = best.watermark is not None and best.watermark.state == IDLE
            self.must_check_upstream |= self.clock.any_idle or claims_idle
        if best is None or self.must_check_upstream:
            return None
        if self.clock.upstream == BEHIND and best.head_time > self._seen and best in self.streams:
            others = [queue for queue in self.queues if queue.is_open and queue not in self.streams]
            return self._with_upstream(others[0]) if others else None
        return best


def _saved_stamp(queue: InputQueue) -> tuple[int, int]:
    return queue.tracker.recovered.stamps.get(queue.next_offset, (MIN_TIME, MIN_TIME))
