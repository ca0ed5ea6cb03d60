"""The alert rules and the Grafana dashboard in docs/monitoring, against the metrics that a worker exports."""

import dataclasses
import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from asyncstreams._observe.metrics import exposition
from asyncstreams.monitoring import StandbyStatus
from tests.observe.rig import at_work

DOCS = Path(__file__).parents[2] / "docs"
ALERTS = DOCS / "monitoring" / "alerts.yml"
RULES = yaml.safe_load(ALERTS.read_text())["groups"][0]["rules"]
GRAFANA = json.loads((DOCS / "monitoring" / "grafana.json").read_text())
TARGETS = [target for panel in GRAFANA["panels"] for target in panel["targets"]]
ADDED_LATER = {"instance", "worker"}  # By Prometheus, and by --workers.


@pytest.fixture
async def samples(rig):
    """Of a worker that also restores and has a standby, since those metrics show only then."""
    (launch,) = await at_work(rig)
    status, reading = launch._observer.survey()
    status = dataclasses.replace(
        status,
        partitions=tuple(dataclasses.replace(each, restored=0.5) for each in status.partitions),
        standbys=(StandbyStatus(topic="in", partition=1, lag=3, caught_up=True, incoming=False),),
    )
    families = text_string_to_metric_families(exposition(status, reading).decode())
    return [sample for family in families for sample in family.samples if sample.name.startswith("asyncstreams_")]


def faults(query, caption, samples):
    """The metrics, labels and verdicts that a query or its caption uses, and that are not there."""
    used = set(re.findall(r"asyncstreams_\w+", query))
    found = [sample for sample in samples if sample.name in used]
    labels = set(re.findall(r'(\w+)=~?"', query)) | set(re.findall(r"{{ ?(?:\$labels\.)?(\w+)", caption))
    labels |= set(re.findall(r"\w+", " ".join(re.findall(r"by \((.*?)\)", query))))
    kinds = set(re.findall(r"\w+", " ".join(re.findall(r'kind=~?"(.*?)"', query))))
    rated = set(re.findall(r"(?:rate|increase)\((\w+)", query))
    return {
        *used - {sample.name for sample in found},
        *labels - ADDED_LATER - {label for sample in found for label in sample.labels},
        *kinds - {sample.labels.get("kind") for sample in found},
        *(name for name in rated if not name.endswith(("_total", "_bucket"))),
    }


async def test_every_query_uses_only_what_is_exported(samples):
    queries = [(rule["expr"], rule["annotations"]["summary"]) for rule in RULES]
    queries += [(target["expr"], target["legendFormat"]) for target in TARGETS]
    queries.append((GRAFANA["templating"]["list"][1]["query"], ""))
    assert {query: found for query, caption in queries if (found := faults(query, caption, samples))} == {}

    wrong = 'sum by (step) (rate(asyncstreams_verdict{kind="odd"}[1m])) / asyncstreams_gone'
    assert faults(wrong, "{{topic}}", samples) == {"step", "asyncstreams_verdict", "odd", "asyncstreams_gone", "topic"}


def test_the_manual_lists_the_alerts():
    section = (DOCS / "metrics.md").read_text().partition("## Alerts")[2].partition("\n#")[0]
    assert re.findall(r"^\| `(\w+)`", section, re.M) == [rule["alert"] for rule in RULES]


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("promtool"), reason="This test needs promtool on the PATH.")
async def test_prometheus_parses_every_query_and_fires_each_alert_only_in_trouble(samples, tmp_path):
    queries = [target["expr"].replace("$__rate_interval", "1m") for target in TARGETS]
    panels = [{"record": f"panel:{at}", "expr": query} for at, query in enumerate(queries)]
    (tmp_path / "panels.yml").write_text(yaml.dump({"groups": [{"name": "panels", "rules": panels}]}))

    def series(sample, values):
        labels = ",".join(f'{name}="{value}"' for name, value in sample.labels.items())
        name = sample.name.removeprefix("asyncstreams_")
        return {"series": f"{sample.name}{{{labels}}}", "values": values.get(sample.labels.get("kind", name), "0x70")}

    def case(values, *firing):
        names = [{"labels": f'{{alertname="{name}"}}', "value": 1} for name in firing]
        check = {"expr": 'group by (alertname) (ALERTS{alertstate="firing"})', "eval_time": "65m", "exp_samples": names}
        well = {"ready": "1x70", "none": "1x70", "finished_total": "0+600x70", "backlog_records": "100x70"}
        return {"input_series": [series(each, well | values) for each in samples], "promql_expr_test": [check]}

    troubles = {
        "FallingBehind": {"backlog_records": "5000x70"},
        "RecordStuck": {"oldest_unfinished_age_seconds": "0+60x70"},
        "RecordsGivenUp": {"step_given_up_total": "0+1x70"},
        "WorkerHeldUp": {"breaker": "1x70"},
        "LeftPaused": {"paused": "1x70"},
        "StandbyBehind": {"standby_lag_records": "20000x70"},
        "RebalancingOften": {"rebalances_total": "0+5x70"},
        "NoWorkerReady": {"ready": "1x10 stale"},
    }
    assert list(troubles) == [rule["alert"] for rule in RULES]
    cases = [case({}), *(case(values, name) for name, values in troubles.items())]
    tests = {"rule_files": [str(ALERTS), "panels.yml"], "tests": [each | {"interval": "1m"} for each in cases]}
    (tmp_path / "tests.yml").write_text(yaml.dump(tests))
    result = subprocess.run(["promtool", "test", "rules", "tests.yml"], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
