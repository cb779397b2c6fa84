"""`save`, `load` and `convert`: one checkpoint for every backend and number of ranks."""
