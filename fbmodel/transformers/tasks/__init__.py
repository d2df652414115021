"""For each family of tasks: what to trace, what the file must say, and the check against its reference."""
