"""Everything that changes a run: backups, the record of patches, the source diff, and the state kept for a retry."""
