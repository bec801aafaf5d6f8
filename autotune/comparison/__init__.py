"""`autotune compare`: what changed between two saved runs, and whether noise explains it."""
