"""What users compose, and its compilation into a plan."""
