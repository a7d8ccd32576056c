"""The parts of standin.py: the file format, the weights that all families share, and each family."""
