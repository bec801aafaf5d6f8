"""`autotune run`: starting the program, the hooks inside it, and the search for a batch size."""
