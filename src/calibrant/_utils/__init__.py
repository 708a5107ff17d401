"""General-purpose utilities: arrays, threads, random seeds, input limits, atomic writes and text formatting."""
