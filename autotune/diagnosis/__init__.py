"""From finished trials to a run: what bounds the job, and the findings."""
