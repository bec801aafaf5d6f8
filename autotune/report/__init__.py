"""A run in, findings and text out."""
