"""Says why a first connection failed.

A listener that expects another protocol only hangs up, exactly as a restarting broker does. So after a hang-up the
same address is asked, with no credentials, whether it speaks plain Kafka, TLS or SASL.
"""

import asyncio
import contextlib
import ssl
from typing import Any

from aiokafka import errors
from aiokafka.conn import create_conn
from aiokafka.protocol.admin import SaslHandShakeRequest

from asyncstreams._api.errors import AsyncStreamsError, UsageError
from asyncstreams._broker.kafka.faults import causes, describe
from asyncstreams._broker.protocol import Refused, Unavailable

_PROBE_TIMEOUT = 0.8


async def diagnose(error: Exception, host: str, port: int, client: Any) -> AsyncStreamsError:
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
        if isinstance(cause, NotImplementedError | errors.IncompatibleBrokerVersion):
            return f"its version is not supported ({cause})"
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
