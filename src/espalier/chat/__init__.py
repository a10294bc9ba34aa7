"""Messages, and their rendering into tokens."""
