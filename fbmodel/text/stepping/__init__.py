"""How generations take their steps: together, from remembered prompts, and within a limit on memory."""
