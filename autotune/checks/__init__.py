"""Whether a setting leaves the data as it is."""
