"""A checkpoint's files, as docs/checkpoints.md specifies them."""
