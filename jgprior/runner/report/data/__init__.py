"""What the report of a fit shows, as plain JSON of a bounded size. A run folder stores it."""
