"""What every optimizer runs on: its life cycle, its rule, its gradients and its kernels."""
