"""Turns the patches of a run into `fix.diff`, from what the successful retries did."""
