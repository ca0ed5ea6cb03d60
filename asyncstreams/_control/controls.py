"""`Controls`, which `app.control` and `harness.control` are."""

from __future__ import annotations

import builtins
from collections.abc import Awaitable, Callable, Iterable
from contextlib import aclosing
from types import EllipsisType
from typing import Any

import anyio

from asyncstreams._api.control import Control
from asyncstreams._api.durations import Duration, seconds
from asyncstreams._api.errors import BrokerError, UsageError
from asyncstreams._broker.protocol import Broker, Partition, Unavailable
from asyncstreams._calls.policies import Limit
from asyncstreams._config.settings import Settings, positive
from asyncstreams._control import selectors
from asyncstreams._environment import Environment
from asyncstreams._formats import controls, names
from asyncstreams._formats.controls import Answer, Override, Pause, Rate, Record, RetryNow, Selector, Skip
from asyncstreams._observe.controls import in_force, of_skip
from asyncstreams._plan import Plan
from asyncstreams._topics.controls import Board, ControlsTopic
from asyncstreams._topics.internal import InternalTopics
from asyncstreams._topics.layout import Layout

_LONGEST_REASON = 1000
_MOST_CALLS = 2**31 - 1
PATIENCE = 5.0  # Seconds that a skip waits to hear which record it has taken.


class Controls:
    """Steers every worker of the app. A selector is one of `key`, `tenant`, `step` and `topic`, or none for all."""

    def __init__(
        self,
        plan: Plan,
        settings: Settings,
        broker: Broker,
        environment: Environment,
        written: Callable[[int], Awaitable[None]] | None = None,
        patience: float = PATIENCE,
    ) -> None:
        """`written` is given the offset after each write, and may wait until that has taken effect."""
        self._plan = plan
        self._settings = settings
        self._broker = broker
        self._wall = environment.wall
        self._random = environment.random
        self._topic = ControlsTopic(broker, settings.group, environment.wall)
        self._catalog = InternalTopics(broker, plan, settings, environment.random)
        self._written = written
        self._patience = patience

    async def pause(
        self,
        *,
        key: Any = ...,
        tenant: str | EllipsisType = ...,
        step: str | EllipsisType = ...,
        topic: str | EllipsisType = ...,
        reason: str = "",
    ) -> None:
        """No new call starts for what is selected. Its records wait in order, and running calls finish."""
        layout = await self._layout()
        selector = await self._selector(layout, key, tenant, step, topic)
        selectors.check(layout, selector)
        await self._write([Pause(self._wall(), selector, _reason(reason))])

    async def resume(
        self,
        *,
        key: Any = ...,
        tenant: str | EllipsisType = ...,
        step: str | EllipsisType = ...,
        topic: str | EllipsisType = ...,
    ) -> None:
        """Lifts the pause that has this selector, and no other. A tenant's pause after failures ends too."""
        layout = await self._layout()
        selector = await self._selector(layout, key, tenant, step, topic)
        paused = [pause.selector for pause in (await self._board()).all(Pause)]
        lifted = [each for each in paused if each == selector or set(each.keys) & set(selector.keys)]
        if not lifted:  # One that is in force may name what a deploy has since removed.
            selectors.check(layout, selector)
        await self._write(lift=map(controls.pause_key, lifted or [selector]))

    async def retry(
        self,
        *,
        key: Any = ...,
        tenant: str | EllipsisType = ...,
        step: str | EllipsisType = ...,
        topic: str | EllipsisType = ...,
    ) -> None:
        """What is selected and waits for a retry or a breaker is tried now."""
        layout = await self._layout()
        selector = await self._selector(layout, key, tenant, step, topic)
        selectors.check(layout, selector)
        await self._write([RetryNow(self._wall(), selector)])

    async def skip(self, *, key: Any, topic: str | EllipsisType = ..., reason: str = "") -> Control | None:
        """Gives up the key's oldest unfinished record, in `topic` if that is given. Returns None if it has none.

        The result says which record that is, unless no worker has come to it within five seconds.
        """
        if key is None:
            raise UsageError("A skip needs a key. To end a call whose record has none, set a timeout for its step.")
        layout = await self._layout()
        chosen = selectors.one_of({"topic": topic})
        has_letters = self._settings.dead_letter is not None
        topics = selectors.skippable_topics(layout, chosen[1] if chosen else None, has_dead_letters=has_letters)
        keys = await selectors.key_forms(layout, key, topics)
        id = f"{self._random.getrandbits(64):016x}-{(await self._board()).position}"
        skip = Skip(self._wall(), id, keys, await self._ends(layout, topics), _reason(reason))
        return await self._outcome(skip, await self._write([skip]))

    async def unskip(self, *, key: Any) -> None:
        """Withdraws the key's skips that have not found their record yet."""
        layout = await self._layout()
        keys = await selectors.key_forms(layout, key, layout.inputs)
        board = await self._board()
        waiting = [skip for skip in board.all(Skip) if not board.taken_by(skip) and set(skip.keys) & set(keys)]
        if waiting:
            await self._write(lift=map(controls.key_of, waiting))

    async def set(
        self,
        step: str,
        *,
        concurrency: int | None = None,
        rate: Limit | None = None,
        timeout: Duration | None = None,
        reason: str = "",
    ) -> None:
        """Overrides options of a step until `unset`. Those that are not given stay as they are."""
        selectors.require_text(step, "A control's step", 255)
        selectors.tunable_step(await self._layout(), step)
        options: builtins.list[dict[str, Any]] = []
        if concurrency is not None:
            options.append({"concurrency": min(positive(concurrency, "concurrency"), _MOST_CALLS)})
        if rate is not None:
            options.append({"rate": _rate(rate)})
        if timeout is not None:
            options.append({"timeout": seconds(timeout, "timeout")})
        if not options:
            raise UsageError("set needs at least one of concurrency, rate and timeout.")
        await self._write([Override(self._wall(), step, reason=_reason(reason), **option) for option in options])

    async def unset(self, step: str) -> None:
        """Gives a step the options of the code again."""
        selectors.require_text(step, "A control's step", 255)
        if not any(override.step == step for override in (await self._board()).all(Override)):
            selectors.tunable_step(await self._layout(), step)
        await self._write(lift=[controls.override_key(step, option) for option in controls.OPTIONS])

    async def list(self) -> builtins.list[Control]:
        """The pauses, overrides and unfinished skips, oldest first."""
        return in_force(self._plan, await self._board())

    async def _board(self) -> Board:
        return await self._topic.load() if await self._topic.exists() else Board()

    async def _layout(self) -> Layout:
        bare = Layout(self._plan, self._settings, {})
        return Layout(self._plan, self._settings, await self._broker.topics(None if bare.has_patterns else bare.named))

    async def _selector(self, layout: Layout, key: Any, tenant: object, step: object, topic: object) -> Selector:
        chosen = selectors.one_of({"key": key, "tenant": tenant, "step": step, "topic": topic})
        if chosen is None:
            return Selector("app")
        kind, value = chosen
        if kind == "key":
            return Selector("key", keys=await selectors.key_forms(layout, value, layout.inputs))
        return Selector(kind, str.__str__(value))  # type: ignore[arg-type]

    async def _ends(self, layout: Layout, topics: builtins.list[str]) -> dict[str, builtins.list[int]]:
        replays = [names.replay(self._settings.group, topic) for topic in topics]
        counts = await self._broker.topics([*topics, *replays])
        partitions = [Partition(topic, number) for topic, count in counts.items() for number in range(count)]
        committed = self._settings.isolation_level == "read_committed"
        ends = await self._broker.end_offsets(partitions, committed=committed) if partitions else {}
        by_topic = {topic: [ends[Partition(topic, at)] for at in range(count)] for topic, count in counts.items()}
        return {topic: offsets for topic, offsets in by_topic.items() if any(offsets)}

    async def _write(self, records: Iterable[Record] = (), *, lift: Iterable[bytes] = ()) -> int:
        """Is never repeated, since a skip that was written twice could take two records."""
        await self._catalog.ensure([self._topic.spec], await self._broker.topics([self._topic.name]))
        try:
            end = await self._topic.write(records, lift=lift)
        except Unavailable as error:
            raise BrokerError(f"The control may or may not be in force, so list them to see. {error}") from None
        if self._written:
            await self._written(end)
        return end

    async def _outcome(self, skip: Skip, start: int) -> Control | None:
        if not skip.ends:
            return None
        board = Board(start)
        end = None if self._patience else await self._topic.end()
        with anyio.move_on_after(self._patience or None):
            async with aclosing(self._topic.read(board, end)) as batches:
                async for changes in batches:
                    for key, record in changes:
                        if isinstance(record, Answer) and record.skip == skip.id and record.record:
                            return of_skip(self._plan, skip, record.record)
                        if record is None and key == controls.key_of(skip):
                            return None
        return of_skip(self._plan, skip, None)


def _reason(reason: object) -> str:
    return selectors.require_text(reason, "A control's reason", _LONGEST_REASON)


def _rate(rate: object) -> Rate:
    if not isinstance(rate, Limit):
        raise UsageError(f"rate must be a Limit(...), not {rate!r}.")
    if rate._key is not None:
        raise UsageError("A Limit that is set by a control cannot have key=. The step keeps the key that its code has.")
    return Rate(rate._amount, rate._per, "app" if rate._scope == "app" else "worker")
