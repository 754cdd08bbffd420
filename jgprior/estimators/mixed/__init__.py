"""Every group at once: the fit, its updates, and its picture."""
