"""Users' text on a terminal, escaped so that a line of JSON stays valid. The status spells escapes as Python does."""

import json


def printable(text: str) -> str:
    """Whatever a terminal could take for a command is written as JSON would escape it."""
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() else _escaped(each) for each in text)


def _escaped(character: str) -> str:
    return "\\u007f" if character == "\x7f" else json.dumps(character)[1:-1]
