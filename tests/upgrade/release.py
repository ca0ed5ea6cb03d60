"""The last release, taken from this repository's history, and the way to make a process import it."""

import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from tests.support.cache import cached
from tests.support.processes import ROOT

COMMIT = "a37430bcd9c861f38c608c7a86044bfcf5f84d2e"
EXPECTED_HOME = "TEST_PACKAGE_HOME"


@dataclass(frozen=True)
class Version:
    """A copy of the package, in the directory `home`."""

    name: str
    home: Path

    @property
    def environ(self):
        """Python would otherwise put the checkout first, as the current directory. The app checks what it got."""
        path = os.pathsep.join(map(str, [self.home, ROOT]))
        return {"PYTHONSAFEPATH": "1", "PYTHONPATH": path, EXPECTED_HOME: str(self.home)}

    def run(self, module, *arguments, environ):
        """Runs a module to its end, and returns what it printed."""
        command = [sys.executable, "-m", module, *arguments]
        done = subprocess.run(command, env=os.environ | environ | self.environ, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout


PRESENT = Version("present", ROOT)


def is_in_history():
    return subprocess.run(["git", "-C", ROOT, "cat-file", "-e", COMMIT], capture_output=True).returncode == 0


def released_file(path):
    return subprocess.check_output(["git", "-C", ROOT, "show", f"{COMMIT}:{path}"], text=True)


def install():
    """It shares its dependencies with the present code."""

    def pip_install(home):
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps"]
        subprocess.run([*pip, "--target", home, f"git+{ROOT.as_uri()}@{COMMIT}"], check=True)

    return Version("release", cached(f"release-{COMMIT}", pip_install))
