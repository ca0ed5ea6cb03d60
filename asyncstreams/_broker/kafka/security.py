"""Turns the TLS and SASL settings into aiokafka's arguments, and logs in with a token."""

import ssl
from collections.abc import Awaitable, Callable
from typing import Any

from aiokafka import errors
from aiokafka.abc import AbstractTokenProvider
from aiokafka.conn import OAuthAuthenticator

from asyncstreams._api.errors import UsageError
from asyncstreams._broker.protocol import Unavailable
from asyncstreams._config.settings import Settings

_TLS = ("ssl_cafile", "ssl_certfile", "ssl_keyfile", "ssl_password")
_SASL = ("sasl_mechanism", "sasl_username", "sasl_password", "sasl_extensions", "oauth_token")


def security_config(settings: Settings) -> dict[str, Any]:
    tls = [name for name in _TLS if getattr(settings, name)]
    sasl = [name for name in _SASL if getattr(settings, name)]
    protocol = settings.security_protocol or ("SASL_SSL" if sasl else "SSL" if tls else "PLAINTEXT")
    config: dict[str, Any] = {"security_protocol": protocol}
    if protocol.endswith("SSL"):
        config["ssl_context"] = _tls_context(settings)
    elif tls:
        raise UsageError(f"{tls[0]} is set, but security_protocol {protocol} has no TLS. Unset one of them.")
    if protocol.startswith("SASL"):
        config |= _sasl_config(settings)
    elif sasl:
        raise UsageError(f"{sasl[0]} is set, but security_protocol {protocol} has no SASL. Unset one of them.")
    return config


def _sasl_config(settings: Settings) -> dict[str, Any]:
    mechanism = settings.sasl_mechanism or ("OAUTHBEARER" if settings.oauth_token else "PLAIN")
    if mechanism == "OAUTHBEARER":
        if not settings.oauth_token:
            raise UsageError("OAUTHBEARER needs oauth_token: an async function, given in code, that returns a token.")
        if settings.sasl_username or settings.sasl_password:
            raise UsageError("OAUTHBEARER uses oauth_token alone. Unset sasl_username and sasl_password.")
        tokens = _Tokens(settings.oauth_token, settings.sasl_extensions)
        return {"sasl_mechanism": mechanism, "sasl_oauth_token_provider": tokens}
    for name in ("oauth_token", "sasl_extensions"):
        if getattr(settings, name):
            raise UsageError(f"{name} is set, but sasl_mechanism is {mechanism}. Unset one of them.")
    if missing := [name for name in ("sasl_username", "sasl_password") if not getattr(settings, name)]:
        raise UsageError(f"SASL {mechanism} needs {' and '.join(missing)}.")
    return {
        "sasl_mechanism": mechanism,
        "sasl_plain_username": settings.sasl_username,
        "sasl_plain_password": settings.sasl_password,
    }


def _tls_context(settings: Settings) -> ssl.SSLContext:
    for name in ("ssl_keyfile", "ssl_password"):
        if getattr(settings, name) and not settings.ssl_certfile:
            raise UsageError(f"{name} needs ssl_certfile, the certificate that the key belongs to.")
    for name in ("ssl_cafile", "ssl_certfile", "ssl_keyfile"):
        if path := getattr(settings, name):
            _require_readable(name, path)
    try:
        context = ssl.create_default_context(cafile=settings.ssl_cafile)
    except ssl.SSLError as error:
        raise UsageError(f"ssl_cafile {settings.ssl_cafile!r} holds no PEM certificate.") from error
    if settings.ssl_certfile:
        try:
            # With no password at all, OpenSSL would ask the terminal for one.
            context.load_cert_chain(settings.ssl_certfile, settings.ssl_keyfile, settings.ssl_password or "")
        except (OSError, ValueError) as error:
            raise UsageError(
                f"ssl_certfile {settings.ssl_certfile!r} and its key cannot be loaded. Both must be PEM and match, "
                "the key must be in that file or in ssl_keyfile, and an encrypted key needs the right ssl_password."
            ) from error
    return context


def _require_readable(name: str, path: str) -> None:
    try:
        open(path, "rb").close()
    except OSError as error:
        shown = "" if "-----BEGIN" in path else f" {path!r}"  # A key given in place of its path is a secret.
        raise UsageError(f"{name}{shown} must name a file that can be read: {error.strerror}.") from None


class TokenExchange(OAuthAuthenticator):  # type: ignore[misc]
    """A broker rejects a token by sending a challenge, which aiokafka takes for success."""

    async def step(self, payload: bytes | None) -> Any:
        if payload:
            raise errors.SaslAuthenticationFailed("the token was rejected")
        return await super().step(payload)


class _Tokens(AbstractTokenProvider):  # type: ignore[misc]
    def __init__(self, fetch: Callable[[], Awaitable[str]], extensions: str | None) -> None:
        self._fetch = fetch
        self._extensions = dict(pair.split("=", 1) for pair in extensions.split(",")) if extensions else {}

    def extensions(self) -> dict[str, str]:
        return self._extensions

    async def token(self) -> str:
        try:
            token: object = await self._fetch()
        except Exception as error:  # Its text may quote the credentials, so only its type is shown.
            raise Unavailable(f"oauth_token raised {type(error).__name__}") from error
        if not isinstance(token, str) or not token:
            raise UsageError(f"oauth_token must return non-empty text, not {type(token).__name__}")
        return token
