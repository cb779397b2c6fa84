"""What every optimizer runs on: base classes, rules, gradient averaging, kernels and sharding."""
