"""One partition's life on a worker: fencing, restore, parking and commits."""
