"""Fitted models and carried priors: what predicts, summarises and saves itself."""
