"""What reads use, and whether any of it has changed."""
