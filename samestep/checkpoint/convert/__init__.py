"""Other people's checkpoints: torch's, Trainer's, Lightning's and Cerebras's."""
