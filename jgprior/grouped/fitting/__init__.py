"""From a table to the posterior of its population."""
