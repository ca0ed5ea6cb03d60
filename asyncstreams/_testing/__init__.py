"""The harness, and the clock and stand-ins that make a run repeatable."""
