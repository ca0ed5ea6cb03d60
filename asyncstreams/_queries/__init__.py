"""Reading committed state in pages, from this worker's files and from the other workers of its group."""
