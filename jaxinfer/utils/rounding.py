"""Whole numbers of pages, tiles and shards."""


def cdiv(dividend: int, divisor: int) -> int:
    """The quotient, rounded up."""
    return (dividend + divisor - 1) // divisor


def round_up(size: int, multiple: int) -> int:
    return cdiv(size, multiple) * multiple
