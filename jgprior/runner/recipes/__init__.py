"""What the names in a config stand for: rows, models, priors and methods."""
