"""Validated settings: what a user can set for an engine and for a request."""

from jaxinfer.config.engine import Cluster, EngineConfig
from jaxinfer.config.sampling import BeamSearchParams, SamplingParams

__all__ = ["BeamSearchParams", "Cluster", "EngineConfig", "SamplingParams"]
