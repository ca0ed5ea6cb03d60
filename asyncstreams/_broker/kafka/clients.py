"""The factory through which users reach the aiokafka clients."""

from typing import Any

from aiokafka import AIOKafkaConsumer, AIOKafkaProducer
from aiokafka.admin import AIOKafkaAdminClient

from asyncstreams._api.errors import UsageError


class Clients:
    """Makes every aiokafka client. Subclass it and pass an instance as the `clients` setting.

    Each method gets the keyword arguments that asyncstreams would use, and returns a client that is not started:
    aiokafka's own, a subclass of it, or a wrapper that keeps one in an attribute and forwards its public methods.
    """

    def consumer(self, **config: Any) -> Any:
        """The group's consumer or, if `group_id` is None, one that reads a changelog or a table."""
        return AIOKafkaConsumer(**config)

    def producer(self, **config: Any) -> Any:
        """An idempotent producer, which is transactional if `transactional_id` is not None."""
        return AIOKafkaProducer(**config)

    def admin(self, **config: Any) -> Any:
        return AIOKafkaAdminClient(**config)


def unwrap(made: Any, kind: type) -> Any:
    """The aiokafka client of this kind that `made` is, or holds behind up to three wrappers."""
    layer = [made]
    for _ in range(4):
        for candidate in layer:
            if issubclass(type(candidate), kind):
                return candidate
        layer = [held for wrapper in layer for held in _attributes(wrapper)]
    raise UsageError(
        f"clients must return an {kind.__name__}, or a wrapper that keeps one in an attribute, "
        f"not {type(made).__name__}"
    )


def _attributes(wrapper: object) -> list[object]:
    slots = [name for base in type(wrapper).__mro__ for name in vars(base).get("__slots__", ())]
    named = [getattr(wrapper, name, None) for name in ("__wrapped__", *slots)]
    return [held for held in (*named, *getattr(wrapper, "__dict__", {}).values()) if held is not None]


def require_kept(client: Any, config: dict[str, Any], **actual: object) -> None:
    """Refuses a client whose factory changed an argument that the guarantees rest on."""
    for name, value in actual.items():
        if value != config.get(name):
            client._closed = True  # It never started, so it need not complain when it is collected.
            raise UsageError(f"clients must leave {name} as {config.get(name)!r}, but changed it to {value!r}")
