"""Measures memory and time for each layer."""
