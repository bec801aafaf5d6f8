"""Understanding, reading and rebuilding the user's loader."""
