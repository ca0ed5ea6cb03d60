"""Per-key state: a bounded write-back cache over SQLite, with the changelog as the truth."""
