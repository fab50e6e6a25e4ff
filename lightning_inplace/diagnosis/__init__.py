"""Turns records into conflicts, advice and the audit. Does not import torch."""
