"""Sees saves and writes, and records them. Needs torch only."""
