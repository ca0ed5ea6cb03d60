"""A real schema registry on loopback: Apicurio, through its Confluent-compatible API. It needs Java 17 and Maven."""

import shutil
import subprocess
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx

from tests.support.cache import cached
from tests.support.kafka import START_TIMEOUT, free_port
from tests.support.outsider import eventually


def _build(server):
    with tempfile.TemporaryDirectory() as project:
        shutil.copytree(Path(__file__).parent, project, dirs_exist_ok=True)
        subprocess.run(["mvn", "-B", "-q", "--global-settings", "settings.xml", "package"], cwd=project, check=True)
        shutil.move(Path(project, "target"), server)


@contextmanager
def apicurio(directory):
    """Gives the URL of an empty registry, whose log is in `directory`."""
    port, log_path = free_port(), directory / "apicurio.log"
    url = f"http://127.0.0.1:{port}/apis/ccompat/v6"
    options = ["-Dquarkus.http.host=127.0.0.1", f"-Dquarkus.http.port={port}", "-Dquarkus.oidc.tenant-enabled=false"]
    jar = cached("apicurio-2.3.1", _build) / "registry-for-tests-1-runner.jar"
    command = ["java", "-Xmx512m", "-XX:TieredStopAtLevel=1", *options, "-jar", jar]

    def answers():
        assert server.poll() is None, log_path.read_text()
        with suppress(httpx.TransportError):
            return httpx.get(f"{url}/subjects", trust_env=False).is_success

    with open(log_path, "w") as log, subprocess.Popen(command, stdout=log, stderr=log, cwd=directory) as server:
        try:
            eventually(answers, START_TIMEOUT)
            yield url
        finally:
            server.kill()
