"""Learned priors beside mixed, additive and boosted models and Gaussian processes, on twelve real grouped tables."""
