"""Tests for topologies: the real runtime and codecs, on a broker in memory and a clock that the test moves."""

from asyncstreams._testing.harness import Harness

__all__ = ["Harness"]
