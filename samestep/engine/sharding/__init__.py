"""`shard_state`: reduce-scatter the gradients, update this rank's shard, all-gather the weights."""
