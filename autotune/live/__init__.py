"""Tuning during training: trials taken from the user's own loop, and the watch."""
