"""The front ends. Each tells a `Run` where its steps begin and end."""
