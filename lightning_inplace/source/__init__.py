"""Reads the user's source, and proves what an edit to it would do."""
