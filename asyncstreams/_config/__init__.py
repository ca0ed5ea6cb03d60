"""What a worker is given: its settings, its environment and the optional extras."""
