"""What standin.py is made of: the file format, the weights that all families share, and each family."""
