"""From a frame to checked rows, their likelihood and their encoding."""
