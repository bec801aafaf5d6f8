"""`autotune selftest`: the tuner against a stopwatch, on the hardware at hand."""
