"""What vendors refuse or get wrong, and the mends for it. No vendor is imported here."""
