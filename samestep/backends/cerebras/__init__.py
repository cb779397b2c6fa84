"""The Cerebras adapter."""
