"""Several hosts on `jax.distributed`. All run the same program, and host 0 schedules."""
