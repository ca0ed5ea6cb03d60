"""The settings: one name each as keyword, variable and flag. Flag beats variable beats code."""

import dataclasses
import difflib
import os
import re
from collections.abc import Awaitable, Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from asyncstreams._api.durations import seconds
from asyncstreams._api.errors import UsageError

PREFIX = "ASYNCSTREAMS_"
POLICIES = ("stop", "dead_letter", "skip")

# Kubernetes sets these for a Service that happens to be called asyncstreams.
_SERVICE_LINK = re.compile(r"(.*_)?(SERVICE_(HOST|PORT.*)|PORT(_\d+_.*)?)")
_TOPIC = re.compile(r"(?!\.{1,2}$)[A-Za-z0-9._-]{1,249}")

# What people bring from other Kafka clients. Spelling would suggest something unrelated, or nothing.
_FOREIGN = {
    "bootstrap_server": "brokers",
    "bootstrap_servers": "brokers",
    "broker_address": "brokers",
    "application_id": "group",
    "consumer_group": "group",
    "group_instance_id": "instance_id",
    "num_standby_replicas": "standby_replicas",
    "sasl_plain_username": "sasl_username",
}
_RUN_FLAGS = ("workers", "reload", "log_level", "log_format")

# Takes a value from code, or its text from a variable or flag, and where it came from.
Parser: TypeAlias = Callable[[Any, str], Any]


def topic_name(value: object, what: str) -> str:
    if not isinstance(value, str) or not _TOPIC.fullmatch(value):
        raise UsageError(f"{what} must be 1 to 249 letters, digits, '.', '_' or '-', not {value!r:.300}")
    return value


def positive(value: object, what: str) -> int:
    if isinstance(value, str) and value.strip().replace("_", "").isdecimal():
        value = int(value.replace("_", ""))
    if isinstance(value, bool) or not isinstance(value, int) or value < 1:
        raise UsageError(f"{what} must be a whole number above 0, not {value!r}")
    return value


def _count(value: object, what: str) -> int:
    if isinstance(value, str) and value.strip().isdecimal():
        value = int(value)
    if isinstance(value, bool) or not isinstance(value, int) or value < 0:
        raise UsageError(f"{what} must be a whole number, 0 or more, not {value!r}")
    return value


def one_of(*choices: str) -> Parser:
    def parse(value: object, what: str) -> str:
        for choice in choices:
            if isinstance(value, str) and value.lower() == choice.lower():
                return choice
        raise UsageError(f"{what} must be one of {', '.join(choices)}, not {value!r}")

    return parse


def nearest(name: str, known: Iterable[str], cutoff: float = 0.5) -> str:
    """A sentence that suggests the closest of `known`, or nothing."""
    return "".join(f" Did you mean {match}?" for match in difflib.get_close_matches(name, list(known), 1, cutoff))


def _text(value: object, what: str) -> str:
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if not isinstance(value, str) or not value:  # The value may be a secret, so only its type is shown.
        raise UsageError(f"{what} must be non-empty text, not {'empty' if value == '' else type(value).__name__}")
    return value


def _switch(value: object, what: str) -> bool:
    word = str(value).lower()
    if word not in ("true", "1", "yes", "on", "false", "0", "no", "off"):
        raise UsageError(f"{what} must be true or false, not {value!r}")
    return word in ("true", "1", "yes", "on")


def _duration(*, zero: bool = False) -> Parser:
    def parse(value: object, what: str) -> float:
        if isinstance(value, str) and re.fullmatch(r"-?(\d+\.?\d*|\.\d+)", value.strip()):
            value = float(value)
        return seconds(value, what, zero=zero)

    return parse


def _brokers(value: object, what: str) -> str:
    listed = value if isinstance(value, list | tuple) else _text(value, what).split(",")
    addresses = [_text(address, what).strip() for address in listed]
    for address in addresses or [""]:
        found = re.fullmatch(r"(?:\[[0-9A-Fa-f:.]+\]|[\w.-]+)(?::(\d+))?", address)
        if not found or int(found[1] or 0) > 65535:
            shown = address.rpartition("@")[2]
            raise UsageError(f"{what} must be HOST:PORT, or several with commas between them, not {shown!r}")
    return ",".join(addresses)


def _listen_address(value: object, what: str) -> str:
    host, _, port = str(value).rpartition(":")
    if not port.isdecimal() or int(port) > 65535:
        raise UsageError(f"{what} must be PORT or HOST:PORT, not {value!r}")
    return f"{host or '127.0.0.1'}:{port}"


def _query_address(value: object, what: str) -> str:
    found = re.fullmatch(r"(?:(\[[0-9A-Fa-f:.]+\]|[\w.-]*):)?([0-9]{1,5})", str(value))
    if not found or int(found[2]) > 65535:
        raise UsageError(f"{what} must be PORT or HOST:PORT, not {value!r}")
    if found[1] in ("0.0.0.0", "[::]"):
        raise UsageError(f"{what} is where other workers connect to, so it cannot be {found[1]}. Give only the port")
    return f"{found[1] or ''}:{found[2]}"


def _extensions(value: object, what: str) -> str:
    """The syntax is that of RFC 7628, which reserves the name auth."""
    pairs = [f"{name}={text}" for name, text in value.items()] if isinstance(value, Mapping) else None
    pairs = pairs or [pair.strip() for pair in _text(value, what).split(",")]
    if not all(re.fullmatch(r"(?!auth=)[A-Za-z]+=[ -+\--~]+", pair) for pair in pairs):
        raise UsageError(f"{what} must be NAME=VALUE, or several with commas between them. A name has only letters")
    return ",".join(pairs)


def _function(value: object, what: str) -> object:
    if not callable(value):
        raise UsageError(f"{what} must be an async function, given in code")
    return value


def _clients(value: object, what: str) -> object:
    if not all(callable(getattr(value, method, None)) for method in ("consumer", "producer", "admin")):
        raise UsageError(f"{what} must be an instance of asyncstreams.Clients or of a subclass, given in code")
    return value() if isinstance(value, type) else value


def _setting(default: Any, parse: Parser, about: str, *, nullable: bool = False, secret: bool = False) -> Any:
    metadata = {"parse": parse, "about": about, "nullable": nullable or default is None, "secret": secret}
    return field(default=default, repr=not secret, metadata=metadata)


@dataclass(frozen=True, kw_only=True)
class Settings:
    brokers: str = _setting("localhost:9092", _brokers, "Kafka's bootstrap servers, with commas between them")
    group: str = _setting("", topic_name, "the consumer group, and the prefix of everything stored")
    guarantee: str = _setting("at_least_once", one_of("at_least_once", "exactly_once"), "at_least_once or exactly_once")
    offset_reset: str = _setting(
        "earliest",
        one_of("earliest", "latest", "error"),
        "where to start with no usable offset: earliest, latest, error",
    )
    isolation_level: str = _setting(
        "read_committed", one_of("read_committed", "read_uncommitted"), "read_committed or read_uncommitted"
    )
    create_topics: bool = _setting(True, _switch, "create missing sinks and internal topics")
    until_caught_up: bool = _setting(False, _switch, "stop once all that was in the sources at the start is committed")

    dead_letter: str | None = _setting(None, topic_name, "the topic for records that are given up")
    on_error: str | None = _setting(None, one_of(*POLICIES), "what a failed record leads to: stop, dead_letter, skip")
    failure_limit: int | None = _setting(
        1000, positive, "stop after one step gives up this many records in a row", nullable=True
    )

    concurrency: int = _setting(1000, positive, "running calls per worker")
    buffer_records: int = _setting(0, positive, "unfinished records per worker")
    buffer_bytes: int = _setting(32 << 20, positive, "bytes of unfinished records per worker")
    cache_bytes: int = _setting(32 << 20, positive, "bytes of state kept in memory per worker")
    commit_interval: float = _setting(1.0, _duration(), "seconds between commits")
    session_timeout: float = _setting(10.0, _duration(), "seconds of silence before the group drops a worker")
    shutdown_timeout: float = _setting(25.0, _duration(zero=True), "seconds that running calls get at shutdown")
    state_dir: str = _setting(".asyncstreams", _text, "the directory for local state")
    standby_replicas: int = _setting(0, _count, "how many more workers keep each task's state up to date")
    compression: str | None = _setting(None, one_of("gzip", "snappy", "lz4", "zstd"), "gzip, snappy, lz4 or zstd")
    instance_id: str | None = _setting(None, topic_name, "a name unique to this worker, for static membership")

    http: str | None = _setting(None, _listen_address, "where to serve the dashboard, metrics and probes")
    advertise: str | None = _setting(None, _text, "the URL that other workers give out as this one's address")
    query_token: str | None = _setting(
        None, _text, "the secret that lets workers ask each other for state", secret=True
    )
    query_address: str | None = _setting(None, _query_address, "where other workers ask this one for state")
    tracing: bool = _setting(False, _switch, "make an OpenTelemetry span for each record")

    security_protocol: str | None = _setting(
        None, one_of("PLAINTEXT", "SSL", "SASL_PLAINTEXT", "SASL_SSL"), "PLAINTEXT, SSL, SASL_PLAINTEXT or SASL_SSL"
    )
    ssl_cafile: str | None = _setting(None, _text, "a PEM file of trusted certificates")
    ssl_certfile: str | None = _setting(None, _text, "a PEM file with this client's certificate, for mutual TLS")
    ssl_keyfile: str | None = _setting(None, _text, "a PEM file with this client's key")
    ssl_password: str | None = _setting(None, _text, "the password of that key", secret=True)
    sasl_mechanism: str | None = _setting(
        None,
        one_of("PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512", "OAUTHBEARER"),
        "PLAIN, SCRAM-SHA-256, SCRAM-SHA-512 or OAUTHBEARER",
    )
    sasl_username: str | None = _setting(None, _text, "the SASL user")
    sasl_password: str | None = _setting(None, _text, "the SASL password", secret=True)
    sasl_extensions: str | None = _setting(None, _extensions, "NAME=VALUE pairs to send with an OAuth token")

    oauth_token: Callable[[], Awaitable[str]] | None = _setting(None, _function, "returns a token", secret=True)
    clients: Any = _setting(None, _clients, "makes the aiokafka clients", secret=True)

    @property
    def error_policy(self) -> str:
        return self.on_error or ("dead_letter" if self.dead_letter else "stop")


FIELDS = {setting.name: setting for setting in dataclasses.fields(Settings)}
CODE_ONLY = ("oauth_token", "clients")


def parse(given: Mapping[str, object], spell: Callable[[str], str] = str) -> dict[str, Any]:
    """Checks settings from one place. `spell` writes a name as it is written there."""
    parsed: dict[str, Any] = {}
    for name, value in given.items():
        if name not in FIELDS:
            raise UsageError(f"{spell(name)} is not a setting.{_hint(name, spell)}")
        about = FIELDS[name].metadata
        unset = value is None or value == "" or (not about["secret"] and str(value).lower() == "none")
        parsed[name] = None if unset and about["nullable"] else about["parse"](value, spell(name))
    return parsed


def known_elsewhere(name: str) -> str | None:
    """The setting that other Kafka clients call `name`."""
    return _FOREIGN.get(re.sub(r"[.-]", "_", name.lstrip("-")))


def _hint(name: str, spell: Callable[[str], str]) -> str:
    if name in _RUN_FLAGS:
        return f" Give `asyncstreams run` the flag {as_flag(name)}."
    meant = known_elsewhere(name) or next(iter(difflib.get_close_matches(name, FIELDS, 1, 0.5)), None)
    return f" Did you mean {spell(meant)}?" if meant else ""


def as_variable(name: str) -> str:
    return PREFIX + name.upper()


def as_flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def resolve(
    name: str, code: Mapping[str, object], environ: Mapping[str, str], flags: Mapping[str, object] | None = None
) -> Settings:
    """The settings of the topology called `name`."""
    variables = {
        variable.removeprefix(PREFIX).lower(): value
        for variable, value in environ.items()
        if variable.startswith(PREFIX) and not _SERVICE_LINK.fullmatch(variable)
    }
    given: dict[str, Any] = {"group": name} | parse(code) | parse(variables, as_variable) | parse(flags or {}, as_flag)
    # Lanes need a few records for each call in flight, or keys that repeat leave slots empty.
    given.setdefault("buffer_records", max(40_000, 3 * given.get("concurrency", 0)))
    settings = Settings(**given)
    if settings.on_error == "dead_letter" and not settings.dead_letter:
        raise UsageError("on_error is dead_letter, but no topic is named. Set dead_letter too.")
    if settings.guarantee == "exactly_once" and settings.isolation_level != "read_committed":
        raise UsageError("exactly_once cannot hold while aborted records are read. Leave isolation_level unset.")
    return settings
