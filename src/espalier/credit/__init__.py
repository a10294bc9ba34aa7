"""Pure functions from trees to advantages, and filters over groups."""
