"""Runs the user's script so that it can be repeated, and so that it changes nothing of theirs."""
