"""From a picture to an answer, with a built file. Needs neither torch nor transformers."""
