"""`sample_cache`, `read_threads` and `batched_reads`: the same batches with less work."""
