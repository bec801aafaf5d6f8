"""Tuning during training: `adaptive`, and `autotune run`."""
