"""From a table to a fitted model, and how good that is."""
