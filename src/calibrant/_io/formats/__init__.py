"""An `InputTable` for each file format. Libraries parse the files; these classes define their rows and columns."""
