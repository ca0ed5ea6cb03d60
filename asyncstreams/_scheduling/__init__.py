"""Who runs when. Nothing here does I/O or reads a clock that it was not given."""
