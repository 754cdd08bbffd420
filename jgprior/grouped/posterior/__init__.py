"""Every group's posterior, given weighted populations."""
