"""Giving controls: what `app.control` and `asyncstreams control` share."""
