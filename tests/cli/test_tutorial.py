"""docs/tutorial.md, followed from top to bottom in an empty folder.

A block of code is saved under the name in its first line. Each command in a `console` block is run, and must print the
lines below it, where `...` stands for anything. Installing and starting Kafka, in the `sh` blocks, are left out.
"""

import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path
from urllib.request import urlopen

from tests.support.outsider import eventually

TUTORIAL = Path(__file__).parents[2] / "docs" / "tutorial.md"


def save(shell, code):
    name, continued = re.match(r"# (\S+\.py)(, continued)?\n", code).groups()
    shell.write(name, shell.read(name) + code if continued else code)


def watch_the_dashboard(shell, arguments):
    worker = shell.start(arguments.replace("--http 8080", "--http 0"))
    shell.wait_for("http://")
    address = re.search(r"http://[\w.]+:\d+", shell.read("log"))[0]

    def verdict():
        with urlopen(f"{address}/status") as reply:
            return json.load(reply)["verdict"]["kind"]

    with urlopen(address) as page:
        assert page.headers.get_content_type() == "text/html"
    eventually(lambda: verdict() == "concurrency")
    worker.send_signal(signal.SIGINT)
    assert worker.wait() == 0, shell.read("log")


def output_of(shell, command):
    program, arguments = command.removesuffix(" | cat").split(" ", 1)
    if program != "asyncstreams":
        path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
        done = subprocess.run(
            command, shell=True, cwd=shell.folder, env=os.environ | {"PATH": path}, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout
    if "--http" in arguments:
        watch_the_dashboard(shell, arguments)
        return ""
    result = shell(arguments, ASYNCSTREAMS_BROKERS=os.environ["ASYNCSTREAMS_BROKERS"])
    assert result.status == 0, result.err
    return result.out


def test_the_tutorial_works_as_written(shell, kafka, unique, monkeypatch):
    monkeypatch.setenv("ASYNCSTREAMS_BROKERS", kafka)
    page = TUTORIAL.read_text().replace("helpdesk", unique)
    for language, block in re.findall(r"^```(\w+)\n(.*?)^```", page, re.MULTILINE | re.DOTALL):
        if language == "python":
            save(shell, block)
        elif language == "jsonl":
            shell.write("tickets.jsonl", block)
        elif language == "console":
            for command, shown in re.findall(r"^\$ (.*)\n((?:[^$].*\n)*)", block, re.MULTILINE):
                pattern = ".*".join(map(re.escape, shown.strip().split("...")))
                assert re.match(pattern, printed := output_of(shell, command), re.DOTALL), f"{command}\n{printed}"
    assert shell.read("flood.jsonl"), "The last part was never reached."
