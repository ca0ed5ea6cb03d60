"""What each node of a topology does to an item."""
