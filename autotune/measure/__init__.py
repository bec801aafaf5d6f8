"""Timing one loader with one set of settings."""
