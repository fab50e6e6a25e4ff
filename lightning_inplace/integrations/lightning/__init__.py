"""InplaceGuard: the only part that imports Lightning."""
