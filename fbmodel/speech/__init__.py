"""From speech to text, with a file that `fbmodel build` made. Needs neither torch nor transformers."""
