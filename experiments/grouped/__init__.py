"""Learned priors beside mixed models and boosting, on ten real grouped tables."""
