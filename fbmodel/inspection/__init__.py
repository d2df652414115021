"""What can be found out about models, as plain data: summaries, differences and trial runs."""
