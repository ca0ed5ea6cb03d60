"""An argument parser whose complaints are short, suggest a fix, and never repeat what may be a secret."""

import argparse
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NoReturn, TypeAlias

from asyncstreams._api.errors import UsageError
from asyncstreams._config.settings import as_flag, known_elsewhere, nearest

if TYPE_CHECKING:
    Commands: TypeAlias = argparse._SubParsersAction[Any]
else:
    Commands = argparse._SubParsersAction


class Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        self._commands: dict[str, Parser] = {}
        super().__init__(allow_abbrev=False, **options)

    def add_subparsers(self, **options: Any) -> Any:
        commands: Commands = super().add_subparsers(**options)
        self._commands = commands.choices
        return commands

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message[0].upper()}{message[1:].rstrip('.')}. See `{self.prog} --help`.")

    def read(self, words: Sequence[str]) -> argparse.Namespace:
        """Parses a whole command line, which starts with a command."""
        first = words[0].partition("=")[0]
        if first in self._commands:
            self._commands[first]._refuse_unknown_flags(words[1:])
        elif first not in self._option_string_actions:
            hint = " Flags go after the command." if first.startswith("-") else nearest(first, self._commands)
            raise UsageError(f"{first} is not a command.{hint} The commands are {', '.join(self._commands)}.")
        args, extra = self.parse_known_args(words)
        if extra:
            raise UsageError(
                f"Argument {list(words).index(extra[0]) + 1} belongs to no flag. A value with spaces needs quotes, and "
                f"a switch takes no value. See `{self.prog} {first} --help`."
            )
        args.words = list(words)
        return args

    def _refuse_unknown_flags(self, words: Sequence[str]) -> None:
        """Goes first, since argparse would take the value of a misspelled flag for something else and print it."""
        known, wants_value = self._option_string_actions, None
        for word in words:
            flag, joined, _ = word.partition("=")
            if wants_value and word.startswith("-") and not re.fullmatch(r"-[\d.]*", word):
                raise UsageError(f"{wants_value} needs a value. One that starts with '-' is written {wants_value}=...")
            if not wants_value and re.match(r"--?[A-Za-z]", flag) and flag not in known:
                meant = known_elsewhere(flag)
                hint = nearest(as_flag(meant) if meant else flag, (name for name in known if name.startswith("--")))
                raise UsageError(f"{flag} is not a flag of `{self.prog}`.{hint}")
            wants_value = flag if flag in known and not joined and known[flag].nargs is None else None
