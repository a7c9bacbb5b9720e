"""Harmony, gpt-oss's format, in which a turn is a series of messages and each has a channel."""
