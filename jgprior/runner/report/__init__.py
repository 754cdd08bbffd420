"""A run's tables, figures and page."""
