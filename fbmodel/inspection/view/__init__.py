"""The page that `fbmodel view` writes. Python gathers what it shows, and `static/` draws that."""
