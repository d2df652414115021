"""Our own operators of the engine, which read a matrix as it is stored. Their source is in kernels/."""
