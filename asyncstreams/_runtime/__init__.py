"""A worker: its group membership, its tasks, and their commits."""
