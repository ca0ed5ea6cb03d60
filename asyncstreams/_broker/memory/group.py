"""The group coordinator, with Kafka's classic protocol.

A rebalance has two rounds. While JOINING, the coordinator waits for every member to join again, and the old generation
may still commit. It then starts a new generation and is SYNCING until the leader sends the shares. Whatever changes the
membership starts the first round again, and answers None to those who wait in the second.

There are no heartbeats, which would need a tick. Instead a member is nudged when its next heartbeat would bring news,
and its session runs down only while it is known to be silent.
"""

import asyncio
import enum
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from asyncstreams._broker.memory.offsets import Offsets
from asyncstreams._broker.protocol import Committed, Fenced, Partition, Share

REBALANCE_TIMEOUT = 30.0


class _State(enum.Enum):
    STABLE = enum.auto()
    JOINING = enum.auto()
    SYNCING = enum.auto()


class Ticket(NamedTuple):
    member: str
    generation: int


class Application(NamedTuple):
    topics: Sequence[str]
    description: bytes


class Joined(NamedTuple):
    ticket: Ticket
    applications: Mapping[str, Application]  # Empty for all but the leader.


class Session:
    """One consumer as the coordinator sees it. It gets a new member id each time that it enters the group."""

    def __init__(self, timeout: float, nudge: Callable[[], None]) -> None:
        self.timeout = timeout
        self.nudge = nudge
        self.member = ""
        self.silent = False
        self.expiry: asyncio.TimerHandle | None = None
        self.application: Application | None = None  # Set once it has joined the present round.
        self._waiting: asyncio.Future[Any] | None = None

    def wait(self) -> asyncio.Future[Any]:
        self.answer(None)
        self._waiting = asyncio.get_running_loop().create_future()
        return self._waiting

    def answer(self, result: Joined | Share | None) -> None:
        if self._waiting and not self._waiting.done():
            self._waiting.set_result(result)

    def stop_expiry(self) -> None:
        if self.expiry:
            self.expiry.cancel()
            self.expiry = None


class Group:
    def __init__(self, name: str, metadata_limit: int) -> None:
        self.name = name
        self.offsets = Offsets(metadata_limit)
        self.members: dict[str, Session] = {}  # The first is the leader.
        self._state = _State.STABLE
        self._generation = 0
        self._entries = 0
        self._shares: Mapping[str, Share] = {}
        self._deadline: asyncio.TimerHandle | None = None

    def stands(self, ticket: Ticket) -> bool:
        return self._state is _State.STABLE and self.knows(ticket)

    def commit(self, ticket: Ticket, offsets: Mapping[Partition, Committed]) -> None:
        if self._state is _State.SYNCING or not self.knows(ticket):
            raise Fenced(f"group {self.name} has moved on from generation {ticket.generation}")
        self.offsets.commit(offsets)

    def join(self, session: Session, application: Application) -> asyncio.Future[Joined | None]:
        if session.member not in self.members:
            self._entries += 1
            session.member = f"member-{self._entries:04}"
            self.members[session.member] = session
            self.set_silent(session, session.silent)
        self.rebalance()
        session.application = application
        answer = session.wait()
        self._end_round_if_all_joined()
        return answer

    def sync(self, ticket: Ticket, shares: Mapping[str, Share] | None) -> asyncio.Future[Share | None]:
        if self._state is _State.JOINING or not self.knows(ticket):
            too_late = asyncio.get_running_loop().create_future()
            too_late.set_result(None)
            return too_late
        answer = self.members[ticket.member].wait()
        if shares is not None and self._state is _State.SYNCING:
            self._shares = shares
            self._enter(_State.STABLE)
        if self._state is _State.STABLE:
            for member, session in self.members.items():
                share = self._shares.get(member, Share([], b""))
                session.answer(Share(list(share.partitions), share.data))
        return answer

    def rebalance(self) -> None:
        if self.members and self._state is not _State.JOINING:
            self._enter(_State.JOINING)
            for session in self.members.values():
                session.application = None
                session.answer(None)
                session.nudge()

    def remove(self, *sessions: Session) -> None:
        leaving = [session for session in sessions if session.member in self.members]
        if not leaving:
            return
        self.rebalance()
        for session in leaving:
            del self.members[session.member]
            session.stop_expiry()
            session.answer(None)
            session.nudge()
        self._end_round_if_all_joined()

    def set_silent(self, session: Session, silent: bool) -> None:
        """A member that stays silent for its session timeout is dropped."""
        session.silent = silent
        if not silent:
            session.stop_expiry()
        elif session.member in self.members and not session.expiry:
            session.expiry = asyncio.get_running_loop().call_later(session.timeout, self.remove, session)

    def knows(self, ticket: Ticket) -> bool:
        return ticket.generation == self._generation and ticket.member in self.members

    def _end_round_if_all_joined(self) -> None:
        applications = {member: session.application for member, session in self.members.items() if session.application}
        if len(applications) < len(self.members):
            return
        self._generation += 1  # Also when the last member has gone, as in Kafka.
        self._enter(_State.SYNCING if self.members else _State.STABLE)
        for rank, (member, session) in enumerate(self.members.items()):
            session.answer(Joined(Ticket(member, self._generation), {} if rank else applications))

    def _enter(self, state: _State) -> None:
        self._state = state
        if self._deadline:
            self._deadline.cancel()
            self._deadline = None
        if state is not _State.STABLE:
            self._deadline = asyncio.get_running_loop().call_later(REBALANCE_TIMEOUT, self._drop_laggards)

    def _drop_laggards(self) -> None:
        if self._state is _State.SYNCING:
            self.remove(next(iter(self.members.values())))
        else:
            self.remove(*(session for session in self.members.values() if not session.application))
