"""The values that users' code handles: errors, records, contexts, stores and the shapes of windows."""
