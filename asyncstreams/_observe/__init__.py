"""What a worker shows of itself. All of it reads the runtime from outside, so that a record pays nothing."""
