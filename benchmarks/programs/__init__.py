"""Public training scripts, for `whole_programs.py`."""
