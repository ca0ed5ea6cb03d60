import json
import re
from pathlib import Path

import pytest

from asyncstreams._config.settings import CODE_ONLY, FIELDS, as_flag
from tests.support.kafka import free_port

ROOT = Path(__file__).parents[2]
COPY = "topology.source('in').sink('out')"


@pytest.mark.parametrize(
    ("line", "says"),
    [
        ("rnu app:topology", "Did you mean run?"),
        ("run", "required: app:topology"),
        ("run app:topology --concurency 5", "Did you mean --concurrency?"),
        ("run app:topology --conc 5", "--conc is not a flag"),
        ("run app:topology --concurrency -5", "--concurrency must be a whole number above 0"),
        ("run app:topology --brokers --reload", "--brokers needs a value"),
        ("run app:topology --workers 0", "--workers must be a whole number"),
        ("run app:topology --until-caught-up yes", "a switch takes no value"),
        ("run app:topology --log-format xml", "invalid choice"),
        ("run app", "Did you mean app:topology?"),
        ("run app:topo", "Did you mean app:topology?"),
        ("run :topology", "module:name or path.py:name"),
        ("run .app:topology", "module:name or path.py:name"),
        ("run ap:topology", "There is no module ap"),
        ("run ap.py:topology", "Did you mean app.py?"),
        ("run app:os", "is of type module, not a Topology"),
        ("run app:forgets", "What app:forgets returns is None"),
        ("run app:needs", "needs no argument"),
        ("run json.py:topology", "another module is already called json"),
        ("run app:topology --key id", "of an --input"),
        ("run app:topology --input in.jsonl --brokers kafka:9092", "Leave out either"),
        ("run app:topology --input in.jsonl --workers 2", "Leave out either"),
        ("run app:topology --input - --reload", "cannot read standard input again"),
        ("run app:topology --input in.jsnl", "Did you mean in.jsonl?"),
        ("run app:topology --input .", "Is a directory"),
        ("run app:topology --input inn=in.jsonl", "Did you mean in?"),
        ("run app:topology --input - --input -", "only one --input"),
        ("run app:topology --input in.jsonl --key other=id", "TOPIC=FIELD"),
        ("run app:topology --input in.jsonl --key a --key b", "A topic has one key"),
        ("replay app:topology", "no dead_letter topic is set"),
        ("replay app:topology --since yesterday", "--since takes an age"),
    ],
)
def test_wrong_usage_gets_one_message(shell, line, says):
    shell.app(f"{COPY}\ndef forgets(): pass\ndef needs(config): pass")
    shell.app(COPY, "json.py")
    shell.write("in.jsonl", [1])
    result = shell(line)
    assert (result.status, result.out) == (2, "")
    assert says in result.message


@pytest.mark.parametrize(
    "line",
    [
        "run --sasl-pasword hunter2 app:topology",
        "run app:topology --sasl-pasword=hunter2",
        "run app:topology --sasl-password -hunter2",
        "run app:topology --sasl-password two hunter2",
        "--sasl-password hunter2 run app:topology",
        "--sasl-password=hunter2 run app:topology",
        "run app:topology --brokers me:hunter2@kafka:9092",
    ],
)
def test_a_mistake_never_echoes_a_secret(shell, line):
    shell.app(COPY)
    result = shell(line)
    assert result.status == 2
    assert "hunter2" not in result.out + result.err


def test_every_setting_has_a_flag(shell):
    flags = set(re.findall(r"--[a-z-]+", shell("run --help").out))
    assert {as_flag(name) for name in FIELDS if name not in CODE_ONLY} | {"--no-create-topics"} <= flags
    assert not flags & {as_flag(name) for name in CODE_ONLY}


def test_a_flag_beats_a_variable_beats_the_code(shell):
    shell.app(f"topology = Topology('app', concurrency=1)\n{COPY}")
    assert "up to 1 call" in shell("describe app:topology").out
    assert "up to 2 calls" in shell("describe app:topology", ASYNCSTREAMS_CONCURRENCY="2").out
    assert "up to 3 calls" in shell("describe app:topology --concurrency 3", ASYNCSTREAMS_CONCURRENCY="2").out


@pytest.mark.parametrize(
    "reference", ["pkg.app:topology", "pkg/app.py:topology", "pkg.app:build", "pkg/app.py:build()"]
)
def test_each_way_to_name_a_topology(shell, reference):
    shell.write("pkg/__init__.py", "TOPIC = 'out'")
    shell.app("from . import TOPIC\ntopology.source('in').sink(TOPIC)\ndef build(): return topology", "pkg/app.py")
    assert shell(f"run {reference} --input -", "7").rows == [("out", None, 7)]


def test_a_file_stays_importable_for_process_children(shell):
    code = "def where(_): return os.getpid() != int(os.environ['PARENT'])\n"
    code += "os.environ.setdefault('PARENT', str(os.getpid()))\n"
    shell.app(code + "topology.source('in').map(where, run_in='process').sink('out')", "far/my-app.py")
    process = shell.start("run far/my-app.py:topology --input -")
    assert json.loads(process.communicate(b"1\n")[0])["value"] is True
    assert process.returncode == 0


def test_a_failure_in_a_process_child_shows_the_users_line(shell):
    shell.app("def invert(n): return 1 / n\ntopology.source('in').map(invert, run_in='process').sink('out')")
    result = shell("run app:topology --input -", "0")
    assert result.status == 1
    assert 'app.py", line 2, in invert' in result.err


@pytest.mark.parametrize(
    ("code", "says"),
    [("import missing_thing", "No module named 'missing_thing'"), ("x = (", "SyntaxError"), ("exit(0)", "SystemExit")],
)
def test_an_import_error_shows_only_the_users_code(shell, code, says):
    shell.app(code)
    result = shell("run app:topology")
    assert result.status == 2
    assert says in result.err
    assert re.findall(r'File ".*/(.*)", line (\d+)', result.err)[0] == ("app.py", "2")
    assert result.err.endswith("error: app could not be imported.\n")


def test_a_topology_that_cannot_be_built_names_its_line(shell):
    shell.app("topology.source('in', order='keys')")
    result = shell("run app:topology")
    assert result.status == 2
    assert "app.py, line 2: order must be one of" in result.message


@pytest.mark.parametrize("workers", [1, 2])
def test_an_unreachable_broker_names_both_ways_to_run(shell, workers):
    shell.app(COPY)
    result = shell(f"run app:topology --brokers 127.0.0.1:{free_port()} --workers {workers}")
    assert result.status == 1
    assert "Cannot reach Kafka" in result.message
    assert "--brokers" in result.err
    assert "--input" in result.err


def test_logs_carry_the_records_place_as_text_or_json(shell):
    shell.app("""
        import logging
        async def noisy(value):
            logging.getLogger("mine").info("saw %s", value["id"])
            return 1 / value["id"]
        topology.source("in").map(noisy).sink("out")
    """)
    assert "[noisy in[0]@1] saw 1\n" in shell("run app:topology --input - --key id", [{"id": 1}]).err
    assert shell("run app:topology --input - --key id --log-level warning", [{"id": 1}]).err == ""
    result = shell("run app:topology --input - --key id --log-format json", [{"id": 0}])
    lines = [json.loads(line) for line in result.err.splitlines()]
    assert lines[0].items() >= {"message": "saw 0", "step": "noisy", "key": "0"}.items()
    assert "ZeroDivisionError" in lines[-1]["exception"]
    assert result.status == 1


DESCRIBED = """
    import re
    topology = Topology("shop", dead_letter="dead")
    async def score(order: dict) -> dict: ...
    orders = topology.source("orders").map(score, timeout=5, retry=Retry(4), rate=Limit(50, per=1))
    big, small = orders.branch(bool)
    small.join(topology.table("customers")).sink("small")
    big.key_by(str, name="by-shop", key=str).window(Tumbling(60)).count(name="n").final().sink("counts")
    topology.source(re.compile('logs-["<b>]+')).sink(lambda value: "x")
"""


def test_describe_shows_the_steps_and_every_topic(shell):
    shell.app(DESCRIBED)
    result = shell("describe app:topology")
    steps, topics = result.out.split("\nTopics\n")
    assert "map score  (timeout 5 s, 4 attempts, 50 per 1 s)\n" in steps
    assert "+- final: write counts\n" in steps
    assert {line.split()[0] for line in topics.splitlines()} == {
        "shop.controls.manifest",
        *("orders", "customers", '/logs-["<b>]+/', "small", "counts", "dead", "shop.by-shop.repartition"),
        *("shop.n.changelog", "shop.customers.changelog", "shop.manifest", "shop.progress", "shop.replayed"),
        *("shop.orders.replay", "shop.customers.replay", "shop.shop.by-shop.repartition.replay"),
    }


def test_describe_draws_mermaid_in_which_names_stay_text(shell):
    shell.app(DESCRIBED)
    chart = shell("describe app:topology --format mermaid").out
    ids = {label: node for node, label in re.findall(r'(n\d+)[(\[]+"([^"]*)"[)\]]+\n', chart)}
    assert chart.startswith("flowchart LR\n")
    assert f"{ids['write shop.by-shop.repartition']} -.-> {ids['read shop.by-shop.repartition']}\n" in chart
    assert set(re.findall(r"\bn\d+\b", chart)) == set(ids.values())
    assert "<b>" not in chart


def test_the_demo_runs_as_its_first_lines_say(shell):
    (shell.folder / "docs").symlink_to(ROOT / "docs")
    command = re.search(r"asyncstreams (run .*)", (ROOT / "docs/examples/demo.py").read_text())[1]
    result = shell(command, PYTHONDONTWRITEBYTECODE="1")
    assert len([row for row in result.rows if row[0] == "triaged"]) == 30
    assert [row for row in result.rows if row[0] != "triaged"] == [
        ("escalations", "acme", "Call them: tickets [101, 113, 125] were all angry")
    ]
    assert "30 lines in, 31 records out. Concurrency fitted" in result.err
