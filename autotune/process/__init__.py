"""Starting, isolating, watching and cleaning up child processes."""
