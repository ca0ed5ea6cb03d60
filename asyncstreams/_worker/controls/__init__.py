"""What a worker does about the controls in force."""
