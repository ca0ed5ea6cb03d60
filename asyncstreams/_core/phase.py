"""The life of one claim to a task. A task that loses its claim is closed for good, and taken over anew."""

from enum import Enum
from typing import Final


class Phase(Enum):
    FOLLOWING = "keeping a copy of its state up to date, while another worker runs it"
    FENCING = "shutting out the last owner, and reading its progress"
    RESTORING = "bringing local state up to the changelogs' ends"
    RUNNING = "starting and finishing jobs"
    SUSPENDED = "neither starting nor finishing jobs, while running calls go on"
    DRAINING = "finishing jobs, and starting no more"
    CLOSED = "over"


_NEXT: Final = {
    Phase.FOLLOWING: (Phase.FENCING, Phase.CLOSED),
    Phase.FENCING: (Phase.RESTORING, Phase.CLOSED),
    Phase.RESTORING: (Phase.RUNNING, Phase.CLOSED),
    Phase.RUNNING: (Phase.SUSPENDED, Phase.DRAINING, Phase.CLOSED),
    Phase.SUSPENDED: (Phase.RUNNING, Phase.DRAINING, Phase.CLOSED),
    Phase.DRAINING: (Phase.CLOSED,),
    Phase.CLOSED: (),
}


class Hold(Enum):
    """Why a task is suspended."""

    REBALANCE = "it may move in the rebalance that is under way"
    DOUBT = "another worker may have run it during a rebalance"
    OUTBOX = "the broker has too many of its outputs still to take"
    STATE = "its unsaved state fills the cache"
    ABANDONED = "its calls were cancelled"


class Life:
    def __init__(self, phase: Phase = Phase.FENCING) -> None:
        self.phase = phase

    def move(self, phase: Phase) -> None:
        if phase is not self.phase and phase not in _NEXT[self.phase]:
            raise RuntimeError(f"A task cannot go from {self.phase.name} to {phase.name}.")
        self.phase = phase
