"""The state before a step, which lets a framework run that step again."""
