"""A worker: its membership of the group, the assignment of tasks, and its start and stop."""
