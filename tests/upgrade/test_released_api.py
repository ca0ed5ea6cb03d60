"""Whatever the release made public is still there, and may only have grown.

`tests/api` holds `public_api.txt` to the code. This holds that file to its released self, which nobody can rewrite.
"""

import ast
import re

import pytest

from tests.support.processes import ROOT
from tests.upgrade.release import released_file

PATH = "tests/api/public_api.txt"
_ENTRY = re.compile(r"(?P<name>(?:class |async |asyncstreams )?[^ (:{=]+)(?P<detail>.*)")


def entries(text):
    """Maps the section, owner and name of each line to the rest of that line."""
    found, section, owner = {}, "", ""
    for line in filter(None, text.splitlines()):
        if line.startswith("#"):
            section, owner = line, ""
            continue
        name, detail = _ENTRY.fullmatch(line.strip()).groups()
        found[section, owner if line.startswith(" ") else "", name] = detail
        owner = owner if line.startswith(" ") else name
    return found


def parameters(signature):
    """The positional parameters in order, and those that may be named, each with its default."""
    arguments = ast.parse(f"def f{signature.replace('<inferred>', 'inferred')}: ...").body[0].args
    names = [each.arg for each in arguments.posonlyargs + arguments.args]
    defaults = [None] * (len(names) - len(arguments.defaults)) + arguments.defaults
    defaults += arguments.kw_defaults
    names += [each.arg for each in arguments.kwonlyargs]
    pairs = [(name, default and ast.unparse(default)) for name, default in zip(names, defaults, strict=True)]
    stars = {star for star, given in (("*", arguments.vararg), ("**", arguments.kwarg)) if given}
    return pairs[: len(pairs) - len(arguments.kwonlyargs)], dict(pairs[len(arguments.posonlyargs) :]), stars


def accepts_the_same_calls(old, new):
    (old_places, old_names, old_stars), (places, names, stars) = parameters(old), parameters(new)
    added = [default for name, default in [*places[len(old_places) :], *names.items()] if name not in old_names]
    keeps_places = places == old_places if "*" in old_stars else places[: len(old_places)] == old_places
    return keeps_places and old_names.items() <= names.items() and old_stars <= stars and None not in added


def keeps(old, new):
    if old.startswith("(") and new.startswith("("):
        (old_call, _, old_bases), (call, _, bases) = old.rpartition(")"), new.rpartition(")")
        return accepts_the_same_calls(f"{old_call})", f"{call})") and keeps(old_bases, bases)
    if old.startswith(":") or "|" in old:  # Base classes, or the words to choose from.
        return set(re.findall(r"\w+", old)) <= set(re.findall(r"\w+", new))
    return old in ("", new)


def broken(released, present):
    found = entries(present)
    return [place[-1] for place, old in entries(released).items() if place not in found or not keeps(old, found[place])]


def test_the_released_api_is_wholly_kept():
    assert broken(released_file(PATH), (ROOT / PATH).read_text()) == []


@pytest.mark.parametrize(
    ("old", "new", "is_kept"),
    [
        ("class A\n    f(a, b=1)", "class A\n    f(a, b=1, c=2, *, d=3)\n    g()", True),
        ("f(a, *, b=1)", "f(a, b=1)", True),
        ("kind: a | b", "kind: a | c | b", True),
        ("class A\n    f()\nclass B", "class A\nclass B\n    f()", False),
        ("f(a, b=1)", "f(a, c=2, b=1)", False),
        ("f(a, b=1)", "f(a, b=2)", False),
        ("f(a, b=1)", "f(a, *, b=1)", False),
        ("f(a)", "f(a, *, b)", False),
        ("f(a, **options)", "f(a)", False),
        ("async f()", "f()", False),
        ("class E(text): A, B", "class E(text): A", False),
        ("--format text|json", "--format text", False),
        ("size=1, SIZE", "size=2, SIZE", False),
        ("lag{group} gauge", "lag{group,topic} gauge", False),
    ],
)
def test_the_comparison_tells_growth_from_a_break(old, new, is_kept):
    assert (broken(old, new) == []) == is_kept
