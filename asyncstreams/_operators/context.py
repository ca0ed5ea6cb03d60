"""What an operator is built from: its node, its stage's shelves and the worker's shared parts."""

import asyncio
from collections.abc import Hashable
from typing import NamedTuple, Protocol

from asyncstreams._config.environment import Environment
from asyncstreams._config.settings import Settings
from asyncstreams._operators.destination import Destination
from asyncstreams._plan import Node, Stage
from asyncstreams._policies import Breaker, Limit
from asyncstreams._scheduling.gates import Circuits, Gate
from asyncstreams._scheduling.limits import Limiter
from asyncstreams._scheduling.slots import Slots
from asyncstreams._state.global_store import GlobalStore
from asyncstreams._state.keyed import StoreInfo


class Host(Protocol):
    """The worker, as operators see it."""

    settings: Settings
    environment: Environment
    loop: asyncio.AbstractEventLoop
    slots: Slots
    gates: list[Gate]
    global_tables: dict[Node, GlobalStore]

    def destination(self, topic: str) -> Destination:
        """Raises `Pending` for a topic that has not been looked up yet."""

    def shift(self, changelog: str) -> int: ...
    def has_canonical_keys(self, topic: str) -> bool: ...
    def stage_limiter(self, limit: Limit, stage: Stage | None) -> Limiter: ...
    def circuits(self, breaker: Breaker) -> Circuits: ...
    def on_close(self, close: "Closer") -> None: ...
    def warn_rarely(self, about: Hashable, message: str, *arguments: object) -> None: ...


class Closer(Protocol):
    def __call__(self) -> object: ...


class OperatorContext(NamedTuple):
    host: Host
    stage: Stage
    node: Node
    rank: int
    shelves: dict[str, StoreInfo]

    @property
    def identity(self) -> tuple[str, int, str]:
        """The arguments of `Operator`."""
        return self.node.name, self.rank, self.node.policy.on_error or self.host.settings.error_policy

    @property
    def tag(self) -> bytes:
        """What this node adds to the id of an item that it makes."""
        return f"/{self.node.name}:".encode()
