"""What the user sees: a run in each form, exports, progress and the log."""
