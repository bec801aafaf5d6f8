"""Which settings to try, when to stop, and which to recommend."""
