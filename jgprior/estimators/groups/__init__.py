"""Every group at once: the fit, and its updates."""
