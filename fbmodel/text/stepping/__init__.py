"""How generations take their steps: together, from the prompt cache, and within a limit on memory."""
