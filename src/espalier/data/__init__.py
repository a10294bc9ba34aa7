"""Users' files, read as rows."""
