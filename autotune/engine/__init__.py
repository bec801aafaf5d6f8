"""The making of a batch: stages around torch's own fetch, in its workers or in this process."""
