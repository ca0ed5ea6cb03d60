"""Puts a worker's verdict in its log when something is wrong, and repeats it ever more rarely."""

import logging
import math

from asyncstreams._observe.status import Verdict

log = logging.getLogger("asyncstreams")

_FIRST_REPEAT, _RAREST_REPEAT = 30, 300  # Seconds.
_ALWAYS_LOUD = ("stuck_key", "failing_step", "breaker", "paused_tenant", "broker")


class Complaints:
    def __init__(self) -> None:
        self._last: tuple[str, float, float] | None = None  # The kind, when it was logged, and the pause after.

    def consider(self, verdict: Verdict, now: float, *, stalled: bool) -> None:
        """A mere limit is logged only if the worker is `stalled`: it has work, and has finished none lately."""
        kind, logged, pause = self._last or ("", -math.inf, 0)
        if verdict.kind == "blocked_loop":  # The sampler has said so.
            return
        if verdict.kind not in _ALWAYS_LOUD and not (stalled and verdict.kind not in ("none", "restore")):
            if kind:
                log.info("No longer held up. %s", verdict.summary)
            self._last = None
        elif verdict.kind != kind or now >= logged + pause:
            log.warning("%s", verdict, extra={"verdict": verdict.kind})
            pause = min(2 * pause, _RAREST_REPEAT) if verdict.kind == kind else _FIRST_REPEAT
            self._last = (verdict.kind, now, pause)
