"""Playing and forking episodes."""
