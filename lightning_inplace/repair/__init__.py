"""Everything that changes a run: backups, the record of patches, and the state kept for a retry."""
