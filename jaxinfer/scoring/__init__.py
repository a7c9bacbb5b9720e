"""Finding the answer in an output, and scoring it against references."""
