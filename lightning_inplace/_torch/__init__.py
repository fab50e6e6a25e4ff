"""Every private name of torch's that this package uses. A new release of torch is dealt with here, and only here."""
