"""How a record gets its tenant, and how that ties its job to what the worker knows of the tenant."""

from collections.abc import Callable
from typing import Any, Final

from asyncstreams._calls.call import Call
from asyncstreams._calls.tenants import Tenants
from asyncstreams._core.job import Job, Operator, Tenant

_MAX_NAME_BYTES: Final = 255


class RecordTenant(Tenant):
    def __init__(self, name: str, concurrency: int, tenants: Tenants) -> None:
        super().__init__(name, concurrency)
        self._tenants = tenants

    def holds(self, job: Job, operator: Operator) -> bool:
        """A record that has made its last call finishes, unless what is left is the step that fails."""
        if not self._tenants.paused or job.call is not None:
            return False
        pause = self._tenants.paused.get(self.name)
        if pause is None or not (isinstance(operator, Call) or operator is pause.step):
            return False
        operator.withdraw(job)
        pause.hold(job)
        return True

    def passed(self, operator: Operator) -> None:
        if self._tenants.streaks:
            self._tenants.streaks.pop((operator, self.name), None)

    def gave_up(self, operator: Operator, limit: int) -> bool:
        return self._tenants.count_failure(self.name, operator, limit)


class TenantFinder:
    """The `tenant=` and `tenant_concurrency=` of one source or `key_by`."""

    def __init__(self, function: Callable[[Any], object], concurrency: int, tenants: Tenants) -> None:
        self._function = function
        self._concurrency = concurrency
        self._tenants = tenants

    def of(self, value: object) -> Tenant:
        name = self._function(value)
        if not isinstance(name, str):
            raise TypeError(f"The function given as tenant= must return a str, not {type(name).__name__}.")
        encoded = name.encode()
        if len(encoded) > _MAX_NAME_BYTES:
            raise ValueError(f"A tenant's name may have {_MAX_NAME_BYTES} bytes, and this one has {len(encoded):,}.")
        text = encoded.decode()  # A subclass, such as an enum, becomes the text that is stored and shown.
        return RecordTenant(text, self._concurrency, self._tenants)
