"""The user's training step: timing it, replaying it, and undoing what it changed."""
