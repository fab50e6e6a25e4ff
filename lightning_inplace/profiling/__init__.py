"""Measures memory and time for each layer. Needs torch only."""
