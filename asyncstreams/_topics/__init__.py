"""Internal topics, and the checks that are made at a deploy."""
