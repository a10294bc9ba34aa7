"""What another rule or model would have scored on a log."""
