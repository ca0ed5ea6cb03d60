"""The messages that the troubleshooting page quotes are ones that the code has."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[1]


def quoted_messages():
    page = (ROOT / "docs/troubleshooting.md").read_text()
    tables = re.findall(r"^\| Message \|.*?\n\n", page + "\n", re.MULTILINE | re.DOTALL)
    first_cells = re.findall(r"^\| (`[^|]*)", "".join(tables), re.MULTILINE)
    return re.findall(r"`([^`]+)`", " ".join(first_cells))


def source():
    """Strings that are split over several lines are joined."""
    text = "".join(path.read_text() for path in (ROOT / "asyncstreams").rglob("*.py"))
    return re.sub(r'"\n\s*f?"', "", text)


def is_in(text, message):
    """An ellipsis stands for what is filled in, and the rest must be inside one string."""
    pattern = re.compile(r"[{%].*".join(map(re.escape, message.split("…"))))
    lines = (text[text.rfind("\n", 0, found.start()) : found.start()] for found in pattern.finditer(text))
    return any('"' in line and '"""' not in line for line in lines)


def test_every_quoted_message_is_in_the_source():
    text, messages = source(), quoted_messages()
    assert len(messages) > 50
    assert [message for message in messages if not is_in(text, message)] == []
    assert not is_in(text, "The source topic … is not there")
