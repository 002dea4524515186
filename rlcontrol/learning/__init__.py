"""Estimates and policies from samples alone."""
