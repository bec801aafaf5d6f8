"""`adaptive` and `autotune run`: trials taken from the user's own training loop."""
