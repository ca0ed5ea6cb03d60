"""The tenants of a status, and the verdicts that are about one of them."""

from collections import Counter

from asyncstreams._calls.tenants import Tenants
from asyncstreams._observe.snapshot import JobSnapshot
from asyncstreams._observe.status import Activity, TenantStatus, Verdict
from asyncstreams._observe.text import counted, tenant_text
from asyncstreams._plan import Plan

MOST_LISTED = 20


class TenantSurvey:
    """A record that waits for an earlier one of its key counts for that one's tenant."""

    def __init__(self, snapshot: JobSnapshot, tenants: Tenants) -> None:
        self.records: Counter[str] = Counter()
        self.paused = tenants.paused
        self._running: Counter[str] = Counter()
        self._held: dict[Activity, Counter[str]] = {"tenant_pause": Counter(), "tenant_limit": Counter()}
        self._limits: dict[str, int] = {}
        self._private = snapshot.private
        for job, activity in snapshot.activities.items():
            if job.tenant is not None:
                name = job.tenant.name
                length = snapshot.lengths.get(job, 1)
                self.records[name] += length
                self._running[name] += activity == "running"
                self._limits[name] = job.tenant.concurrency
                if activity in self._held:
                    self._held[activity][name] += length

    def listed(self) -> tuple[TenantStatus, ...]:
        if self._private:
            return ()
        paused = sorted(self.paused, key=lambda name: -self.records[name])[:MOST_LISTED]
        largest = [name for name, _ in self.records.most_common(MOST_LISTED)]
        return tuple(map(self._status, dict.fromkeys(paused + largest)))

    def pause_verdict(self, plan: Plan) -> Verdict | None:
        """A pause that holds no record limits nothing."""
        held = self._held["tenant_pause"]
        name = next((name for name, _ in held.most_common() if name in self.paused), None)
        if name is None:
            return None
        step = self.paused[name].step
        summary = f"{self._subject(name)} is paused, since step {step.name} gave up too many of its records"
        summary += f" in a row (last error {step.given_up_on})"
        summary += f"; {len(self.paused):,} tenants are paused in all." if len(self.paused) > 1 else "."
        if not all(stage.parks for stage in plan.stages if stage.has_tenants):
            summary += ' Without overflow="park", its records will fill the buffer and hold up other tenants.'
        return Verdict("paused_tenant", summary, "Fix the cause, and then resume the tenant.", step.name)

    def limit_verdict(self) -> Verdict | None:
        for name, records in self._held["tenant_limit"].most_common(1):
            summary = f"{self._subject(name)} is at its tenant_concurrency of {self._limits[name]:,}"
            remedy = "Raise tenant_concurrency if one tenant may have more of the worker."
            return Verdict("concurrency", f"{summary}, with {counted(records, 'record')} waiting.", remedy)
        return None

    def _subject(self, name: str) -> str:
        if self._private:
            return "A tenant, which that worker's own page and log name,"
        return f"Tenant '{tenant_text(name)}'"

    def _status(self, name: str) -> TenantStatus:
        pause = self.paused.get(name)
        return TenantStatus(
            name=tenant_text(name),
            running=self._running[name],
            waiting=self.records[name] - self._running[name],
            paused_by=pause.step.name if pause else None,
        )
