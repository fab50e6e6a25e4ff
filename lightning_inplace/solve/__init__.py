"""`lightning-inplace solve`: runs each proposed edit, and keeps those that train as the script was written to."""
