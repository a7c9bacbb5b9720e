"""The few context lengths that a sparse step is compiled for.

A pattern's `Head.keys`, its cut-offs and the index are arrays over positions, so their cost follows
the width of the page table. A sparse step therefore gets only the table's first part: the smallest
bucket that reaches the end of its segment.
"""

# Sparse prefill starts at this length on a GPU, so smaller buckets would only add programs.
FIRST_BUCKET_ON_GPU = 32768
GROWTH_ON_GPU = 2
# On a CPU compiling costs more, and the estimates stop at the last live key anyway.
FIRST_BUCKET_ON_CPU = 8192
GROWTH_ON_CPU = 4


def context_buckets(max_length: int, on_cpu: bool) -> list[int]:
    """Returns the buckets' lengths in ascending order. The last is `max_length`."""
    size = FIRST_BUCKET_ON_CPU if on_cpu else FIRST_BUCKET_ON_GPU
    buckets = []
    while size < max_length:
        buckets.append(size)
        size *= GROWTH_ON_CPU if on_cpu else GROWTH_ON_GPU
    return [*buckets, max_length]
