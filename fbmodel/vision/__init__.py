"""From a picture to an answer, with a file that `fbmodel build` made. Needs neither torch nor transformers."""
