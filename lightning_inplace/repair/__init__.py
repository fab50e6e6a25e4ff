"""Everything that changes a run: backups, the patches in force, the source diff, and the state kept for a replay."""
