"""What every optimizer runs on: the life cycle, rules and their kernels, exchanges, checkpoints."""
