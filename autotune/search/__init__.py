"""Choosing what to try, and what to recommend. Handed a runner; owns no clock."""
