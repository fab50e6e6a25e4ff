"""Proposes edits to the user's source: for the message, for `fix.diff`, and for `solve` to try."""
