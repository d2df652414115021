"""The dumper and loader factories, and what is done once for every format."""
