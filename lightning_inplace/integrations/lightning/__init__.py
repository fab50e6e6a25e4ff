"""What the guard does inside a Trainer: follows a fit, retries a step, and tells the loggers."""
