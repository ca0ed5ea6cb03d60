"""What the features for paid calls cost. A module here adds rows by defining `ROWS` and `TARGETS`."""
