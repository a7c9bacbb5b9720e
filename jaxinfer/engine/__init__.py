"""The loop that serves requests: start-up, input checks, replicas and beam search."""
