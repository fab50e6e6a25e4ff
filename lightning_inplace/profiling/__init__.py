"""Measures memory and time: each layer's, a step's parts, the peak, its growth, and what would lower it."""
