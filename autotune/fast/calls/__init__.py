"""`call_cache`: answers to costly library calls. Each library has a file, listed in `cache`."""
