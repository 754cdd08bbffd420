"""From earlier groups, or from their fitted models, to a carried prior."""
