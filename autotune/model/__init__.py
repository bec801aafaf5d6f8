"""Speed and memory of settings, from trials. Pure functions: no clock and no process."""
