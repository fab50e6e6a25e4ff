"""The private names of torch's that this package uses. `solve/` wraps a few more, inside a trial only."""
