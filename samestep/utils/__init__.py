"""Small tools that know nothing of optimizers, backends or checkpoints."""
