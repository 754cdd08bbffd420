"""All that makes a certificate: losses in [0, 1], the predictor that is covered, its training, and the statement."""
