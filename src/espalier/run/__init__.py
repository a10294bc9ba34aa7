"""Config, preflight, the training loop and the run directory."""
