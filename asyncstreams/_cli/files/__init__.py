"""`run --input`: the real runtime on the in-memory broker, with JSON Lines in and out."""
