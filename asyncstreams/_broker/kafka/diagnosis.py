"""Makes the first connection, or says why it failed.

A listener that expects another protocol only hangs up, exactly as a restarting broker does. So after a hang-up the
same address is asked, with no credentials, whether it speaks plain Kafka, TLS or SASL.
"""

import asyncio
import contextlib
import ssl
from collections.abc import Awaitable, Callable
from typing import Any, TypeAlias

from aiokafka import errors
from aiokafka.conn import create_conn
from aiokafka.protocol.admin import SaslHandShakeRequest

from asyncstreams._api.errors import AsyncStreamsError, UsageError
from asyncstreams._broker.kafka.calls import spawn
from asyncstreams._broker.kafka.connection import Connection
from asyncstreams._broker.kafka.faults import causes, describe
from asyncstreams._broker.kafka.network import CONNECT_TIMEOUT
from asyncstreams._broker.kafka.views import Metadata, View
from asyncstreams._broker.protocol import Refused, Unavailable

_PROBE_TIMEOUT = 0.8


Opener: TypeAlias = Callable[[str, int], Awaitable[Connection]]


async def bootstrap(connect: Opener, client: Any) -> View:
    """The first answer of the client's bootstrap servers. Attempts overlap, so that a silent one costs little."""
    attempts = [
        spawn(_ask_server(connect, host, port, client, delay=min(0.1 * place, 0.5)))
        for place, (host, port, _) in enumerate(client.hosts)
    ]
    failures: list[AsyncStreamsError] = []
    try:
        for attempt in asyncio.as_completed(attempts):
            try:
                return await attempt
            except AsyncStreamsError as failure:
                failures.append(failure)
    finally:
        for each in attempts:
            each.cancel()
    raise min(failures, key=lambda failure: isinstance(failure, Unavailable))


async def _ask_server(connect: Opener, host: str, port: int, client: Any, delay: float) -> View:
    await asyncio.sleep(delay)
    try:
        async with asyncio.timeout(CONNECT_TIMEOUT):
            connection = await connect(host, port)
            try:
                view: View = await connection.send(Metadata(()))
            finally:
                connection.abort()
        if not view.brokers:
            raise Unavailable("it is still starting")
    except Exception as error:
        raise await _diagnose(error, host, port, client) from error
    return view


async def _diagnose(error: Exception, host: str, port: int, client: Any) -> AsyncStreamsError:
    if isinstance(error, UsageError):
        return error
    reason = _stated_reason(error, client)
    if not reason and isinstance(error, errors.KafkaConnectionError | ssl.SSLError | ConnectionResetError):
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_PROBE_TIMEOUT):
                reason = await _mismatch(host, port, client)
    if reason:
        return Refused(f"Cannot connect to Kafka at {host}:{port}: {reason}.")
    detail = "no answer" if isinstance(error, TimeoutError) else describe(error)
    return Unavailable(f"Cannot reach Kafka at {host}:{port} ({detail}). Check that it runs, and the brokers setting.")


def _stated_reason(error: Exception, client: Any) -> str | None:
    mechanism = client._sasl_mechanism
    for cause in causes(error):
        if isinstance(cause, ssl.SSLCertVerificationError):
            return (
                f"its certificate is not trusted ({cause.verify_message}). "
                "ssl_cafile must hold its issuer, and it must name this host"
            )
        if isinstance(cause, ssl.SSLError) and "ALERT" in str(cause) and "CERTIFICATE" in str(cause):
            return "it wants a client certificate that it trusts. Check ssl_certfile and ssl_keyfile"
        if isinstance(cause, errors.SaslAuthenticationFailed):
            if mechanism == "OAUTHBEARER":
                return "it rejected the token from oauth_token"
            return f"wrong sasl_username or sasl_password for {mechanism}"
        if isinstance(cause, errors.UnsupportedSaslMechanismError):
            return f"it does not offer {mechanism}. Set sasl_mechanism to one that it does"
        if isinstance(cause, errors.IllegalSaslStateError):
            return "this port does not use SASL. Check the port, or unset the SASL settings"
        if isinstance(cause, errors.IncompatibleBrokerVersion):
            return f"its version is not supported ({cause.args[0]})"
    return None


async def _mismatch(host: str, port: int, client: Any) -> str | None:
    tls = client._ssl_context if client._security_protocol.endswith("SSL") else None
    if (wants_sasl := await _wants_sasl(host, port, tls)) is not None:
        if wants_sasl and not client._security_protocol.startswith("SASL"):
            return "this port needs SASL. Set sasl_username and sasl_password, or oauth_token"
        return None
    if tls is None:
        return "this port needs TLS. Set security_protocol to SSL or SASL_SSL" if await _has_tls(host, port) else None
    if await _wants_sasl(host, port, None) is not None:
        return "this port does not use TLS. Check the port, or set security_protocol to PLAINTEXT or SASL_PLAINTEXT"
    return None


async def _wants_sasl(host: str, port: int, tls: ssl.SSLContext | None) -> bool | None:
    """None if no Kafka answers this way."""
    try:
        connection = await create_conn(host, port, ssl_context=tls, security_protocol="SSL" if tls else "PLAINTEXT")
        try:
            return bool((await connection.send(SaslHandShakeRequest("PLAIN"))).enabled_mechanisms)
        finally:
            connection.close()
    except (OSError, errors.KafkaError):
        return None


async def _has_tls(host: str, port: int) -> bool:
    try:
        _, writer = await asyncio.open_connection(host, port, ssl=ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT))
    except OSError as error:  # This context trusts nobody, so being shown a certificate is the answer.
        return isinstance(error, ssl.SSLCertVerificationError)
    writer.close()
    return True
