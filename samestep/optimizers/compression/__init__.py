"""What the optimizers that send less than their gradients share."""

__all__: list[str] = []
