"""Prints pip constraints that hold each dependency to the lowest version that pyproject.toml allows."""

import re
import tomllib
from pathlib import Path


def lowest(project):
    """The `dev` extra is left out, since users never install it."""
    extras = [each for name, listed in project["optional-dependencies"].items() if name != "dev" for each in listed]
    pins = set()
    for requirement in project["dependencies"] + extras:
        if not (found := re.match(r"([\w.-]+)(?:\[.*\])?>=([\w.]+)", requirement)):
            raise SystemExit(f"{requirement!r} in pyproject.toml needs a lower bound, as in name>=1.2.")
        pins.add(f"{found[1]}=={found[2]}")
    return sorted(pins)


if __name__ == "__main__":
    settings = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())
    print(*lowest(settings["project"]), sep="\n")
