"""The state before a step, for a framework that can run the step again."""
