"""`shard_state`: reduce-scatter the gradients, update this rank's part, all-gather the weights."""

__all__: list[str] = []
