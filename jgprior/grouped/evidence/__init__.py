"""The marginal likelihood of each group under a population, with its gradient."""
