"""Adapters, steering and hidden states, as further inputs and outputs of a compiled step.

A batch whose rows use none of them runs a program that has none of this in it.
"""
