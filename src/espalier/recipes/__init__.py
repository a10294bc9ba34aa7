"""The shipped YAML recipes."""
