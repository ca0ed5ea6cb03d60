"""Requests to a registry, and whose fault it is when one fails.

An outage passes, so it is retried here without end. Anything else will not pass, and stops the app. Neither is ever
the record's fault, so neither may reach an error policy.

A registry object lives at module level and has nobody to close it, and its sockets belong to one event loop. So a
client exists only while a request is under way. Requests are rare: one for each schema that a process meets.
"""

import asyncio
import logging
import random
import ssl
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any, TypeVar

from asyncstreams._api.errors import AsyncStreamsError, UsageError

T = TypeVar("T")
log = logging.getLogger("asyncstreams.serdes")

_FIRST_DELAY, _MAX_DELAY = 0.1, 10.0
_WARN_EVERY = 60.0
_PARALLEL_REQUESTS = 8
_CREDENTIALS = "Check the registry's username= and password=, and what that user may do."
_ADVICE = {
    401: _CREDENTIALS,
    403: _CREDENTIALS,
    409: "Make the schema compatible (a new field needs a default), or change the subject's compatibility level.",
    422: "Correct the schema, or the subject's mode.",
}
_UNREGISTERED = {40401, 40402, 40403}


@dataclass(slots=True)
class _Session:
    client: Any
    turns: asyncio.Semaphore = field(default_factory=lambda: asyncio.Semaphore(_PARALLEL_REQUESTS))
    users: int = 0
    warned_at: float | None = None


class Connection:
    def __init__(self, url: str, config: dict[str, Any], secrets: list[str]) -> None:
        self.url = url
        self._config = {**config, "url": url, "max.retries": 0}
        self._secrets = secrets
        self._sessions: dict[asyncio.AbstractEventLoop, _Session] = {}

    async def call(self, purpose: str, request: Callable[[Any], Awaitable[T]], *, writes: bool = False) -> T:
        """Run `request(client)` until the registry answers it. `purpose` completes "cannot ...".

        One that `writes` gets a new client for each attempt. A client that has fetched a schema with a subject takes it
        to be registered there, which it need not be, and in confluent-kafka 2.12 garbles what it answers from memory.
        """
        delay = _FIRST_DELAY
        async with self._session() as session:
            while True:
                try:
                    async with session.turns, self._own_client() if writes else nullcontext(session.client) as client:
                        answer = await request(client)
                except AsyncStreamsError:
                    raise
                except Exception as error:
                    if not _is_outage(error):
                        # The cause stays behind, since a proxy's reply may quote the credentials.
                        raise self._fault(purpose, error) from None
                    self._warn(session, purpose, error)
                else:
                    if session.warned_at is not None:
                        session.warned_at = None
                        log.info("The schema registry at %s answers again.", self.url)
                    return answer
                await asyncio.sleep(delay * random.uniform(0.8, 1.2))
                delay = min(delay * 2, _MAX_DELAY)

    @asynccontextmanager
    async def _session(self) -> AsyncIterator[_Session]:
        loop = asyncio.get_running_loop()
        if loop not in self._sessions:
            self._sessions[loop] = _Session(self._client())
        session = self._sessions[loop]
        session.users += 1
        try:
            yield session
        finally:
            session.users -= 1
            if not session.users:
                del self._sessions[loop]
                await _close(session.client)

    @asynccontextmanager
    async def _own_client(self) -> AsyncIterator[Any]:
        client = self._client()
        try:
            yield client
        finally:
            await _close(client)

    def _client(self) -> Any:
        from confluent_kafka.schema_registry import AsyncSchemaRegistryClient

        try:
            return AsyncSchemaRegistryClient(self._config)
        except (OSError, ValueError) as error:
            raise UsageError(
                f"The TLS options of the schema registry at {self.url} cannot be loaded: {self._describe(error)}. "
                "Check the files, and the key's password."
            ) from None

    def _warn(self, session: _Session, purpose: str, error: Exception) -> None:
        now = asyncio.get_running_loop().time()
        if session.warned_at is None or now - session.warned_at >= _WARN_EVERY:
            session.warned_at = now
            message = "Cannot %s: the schema registry at %s is unavailable (%s). Records that need it wait."
            log.warning(message, purpose, self.url, self._describe(error))

    def _fault(self, purpose: str, error: Exception) -> AsyncStreamsError:
        if _is_tls_refusal(error):
            advice = "Check the registry's URL and its ssl_cafile=, ssl_certfile= and ssl_keyfile=."
        elif getattr(error, "error_code", None) in _UNREGISTERED:
            advice = 'Register the schema under that subject first, or let the serde do so: use="register".'
        else:
            advice = _ADVICE.get(getattr(error, "http_status_code", 0), "Check that the URL is the registry's.")
        return AsyncStreamsError(
            f"Cannot {purpose} at the schema registry {self.url}: {self._describe(error)}. {advice}"
        )

    def _describe(self, error: Exception) -> str:
        text = str(error) or type(error).__name__
        for secret in self._secrets:
            text = text.replace(secret, "***")
        return text if len(text) <= 1000 else text[:1000] + "..."


async def _close(client: Any) -> None:
    """Ends as `async with` would, but even if cancelled. The client has no `aclose` before confluent-kafka 2.16."""
    task = asyncio.ensure_future(client.__aexit__(None, None, None))
    try:
        await asyncio.shield(task)
    except asyncio.CancelledError:
        await task
        raise


def _is_outage(error: Exception) -> bool:
    status = getattr(error, "http_status_code", None)
    if status is not None:
        return bool(status >= 500 or status in (408, 429))
    # By name, because Confluent's client is built on httpx in some releases and on httpx2 in others.
    transport = any(kind.__name__ == "TransportError" for kind in type(error).__mro__)
    return (transport or isinstance(error, OSError)) and not _is_tls_refusal(error)


def _is_tls_refusal(error: BaseException) -> bool:
    signs = ("CERTIFICATE", "UNKNOWN_CA", "HANDSHAKE_FAILURE", "WRONG_VERSION_NUMBER")
    reasons = (str(getattr(cause, "reason", "")) for cause in _causes(error) if isinstance(cause, ssl.SSLError))
    return any(sign in reason for reason in reasons for sign in signs)


def _causes(error: BaseException) -> Iterator[BaseException]:
    cause: BaseException | None = error
    while cause is not None:
        yield cause
        cause = cause.__cause__ or cause.__context__
