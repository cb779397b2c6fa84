"""What a rule is, what it is given, and what running one means."""
