"""The partition of a key."""

from __future__ import annotations

from functools import lru_cache
from typing import TYPE_CHECKING, Final

if TYPE_CHECKING:
    from mypy_extensions import i64  # Compiled, these are machine words. Every product below fits one.

_FACTOR: Final = 0x5BD1E995
_WORD: Final = 0xFFFFFFFF
_COMPILED: Final = not __file__.endswith(".py")
_LONGEST_REMEMBERED: Final = 128


def murmur2(key: bytes) -> int:
    """The hash that Java's default partitioner takes modulo the partition count."""
    size: i64 = len(key)
    state: i64 = 0x9747B28C ^ size
    at: i64 = 0
    while at + 4 <= size:
        word: i64 = key[at] | key[at + 1] << 8 | key[at + 2] << 16 | key[at + 3] << 24
        word = word * _FACTOR & _WORD
        state = (state * _FACTOR ^ (word ^ word >> 24) * _FACTOR) & _WORD
        at += 4
    if at < size:
        rest: i64 = 0
        while at < size:
            size -= 1
            rest = rest << 8 | key[size]
        state = (state ^ rest) * _FACTOR & _WORD
    state = (state ^ state >> 13) * _FACTOR & _WORD
    return (state ^ state >> 15) & 0x7FFFFFFF


_remembered: Final = lru_cache(100_000)(murmur2)


def partition_of(key: bytes, partitions: int) -> int:
    """Compiled, hashing a key costs less than looking it up. As Python it costs ten times as much."""
    if _COMPILED or len(key) > _LONGEST_REMEMBERED:
        return murmur2(key) % partitions
    return _remembered(key) % partitions
