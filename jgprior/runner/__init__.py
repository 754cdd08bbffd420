"""Configs, runs, sweeps, run folders and reports. The mathematics is all in the layers below."""
