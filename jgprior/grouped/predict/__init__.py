"""What the groups' posteriors say about rows and coefficients."""
