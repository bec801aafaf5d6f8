"""Running and measuring trials of the real loader."""
