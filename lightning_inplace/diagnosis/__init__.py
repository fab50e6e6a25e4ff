"""Turns records into conflicts, advice and the audit."""
