"""What the commands find out or do, as plain data. Nothing here prints."""
