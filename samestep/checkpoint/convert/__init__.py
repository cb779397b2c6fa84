"""Converts others' checkpoints: torch's, DCP's, Trainer's, Lightning's and Cerebras's."""
