"""What an operator is built from."""

from collections.abc import Callable, Container, Coroutine, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from asyncstreams._calls.call import Call
from asyncstreams._calls.runners import Runners
from asyncstreams._calls.shared import SharedLimits
from asyncstreams._config.settings import Settings
from asyncstreams._environment import Environment
from asyncstreams._operators.destination import Destination
from asyncstreams._operators.warnings import Warnings
from asyncstreams._plan import Node, Stage
from asyncstreams._state.global_store import GlobalStore
from asyncstreams._state.keyed import StoreInfo
from asyncstreams._state.large_keys import LargeKeys


@dataclass(frozen=True)
class OperatorContext:
    """An operator keeps the parts that it uses, and never this."""

    node: Node
    rank: int
    stage: Stage
    stores: Mapping[str, StoreInfo]
    calls: list[Call]  # The stage's steps, to which each adds itself.
    settings: Settings
    environment: Environment
    warnings: Warnings
    destination: Callable[[str], Destination]  # Raises `Pending` for a topic that has not been looked up yet.
    send: Callable[..., Coroutine[Any, Any, None]]  # Writes a record outside the task's transaction.
    canonical_topics: Container[str | None]  # The repartition topics in which equal keys have equal bytes.
    global_stores: Mapping[Node, GlobalStore]
    runners: Runners
    limits: SharedLimits
    large_keys: LargeKeys
    pools: ExitStack  # Closed when the worker ends.

    @property
    def identity(self) -> tuple[str, int, str]:
        """A name, an index and an error policy, as `Operator` takes them."""
        return self.node.name, self.rank, self.node.policy.on_error or self.settings.error_policy

    @property
    def tag(self) -> bytes:
        """What this node adds to the id of an item that it makes."""
        return f"/{self.node.name}:".encode()
