"""Checks of a table and of its fit. Each gives warnings or notes, and changes nothing."""
