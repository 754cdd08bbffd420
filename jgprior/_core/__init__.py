"""Helpers for pytrees and batches that every numerical layer shares."""
