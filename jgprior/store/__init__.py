"""Run folders and saved models on disk, in every format version. Nothing here loads JAX."""
