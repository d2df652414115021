"""One folder for each format, with all that we know of it behind a `Codec`, and what the folders share."""
