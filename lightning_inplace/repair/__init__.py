"""Patches, snapshots and the source diff. Needs torch only."""
