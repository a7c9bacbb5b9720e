"""DeepSeek's routing: a token's experts all come from its best few groups of experts."""

from dataclasses import dataclass, replace
from typing import Literal

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jaxinfer.model.mlps.experts import ExpertWeights, MixtureOfExperts, Routing
from jaxinfer.model.spec import ModelSpec
from jaxinfer.model.weights import Tensor
from pallas_kernels import sum_rows


@dataclass(frozen=True)
class GroupedExperts(MixtureOfExperts):
    """With V2's softmax, a group is as good as its best expert. With V3's sigmoid, it is as good as
    its best two, and a bias for each expert moves the choice but not the weights."""

    scoring: Literal["softmax", "sigmoid"] = "sigmoid"
    num_groups: int = 1
    top_groups: int = 1
    scale: float = 1.0  # It multiplies the router's weights.

    def __post_init__(self) -> None:
        super().__post_init__()
        group_size, left_over = divmod(self.num_experts, self.num_groups)
        if left_over or self.top_groups > self.num_groups:
            raise ValueError(
                "config.json: n_group must divide the experts, and be topk_group or more"
            )
        if self.top_groups * group_size < self.top_k:
            raise ValueError("config.json: num_experts_per_tok exceeds the experts in topk_group")

    def describe_weights(self, spec: ModelSpec, outputs_first: bool) -> ExpertWeights:
        weights = super().describe_weights(spec, outputs_first)
        if self.scoring == "softmax":
            return weights
        bias = replace(Tensor.of(scores=self.num_experts), dtype="float32")
        return replace(weights, choice_bias=bias)

    @jax.named_scope("router")
    def route(self, spec: ModelSpec, weights: ExpertWeights, scores: Array) -> Routing:
        if self.scoring == "softmax":
            scores = jnp.exp(scores - scores.max(axis=1, keepdims=True))
            scores /= sum_rows(scores, spec.batch_invariant)
            ranking = scores
        else:
            scores = jax.nn.sigmoid(scores)
            ranking = scores + weights.choice_bias
        _, experts = lax.top_k(self._within_best_groups(ranking), self.top_k)
        router_weights = jnp.take_along_axis(scores, experts, axis=1)
        if self.renormalize:
            router_weights /= sum_rows(router_weights, spec.batch_invariant) + 1e-20
        return Routing(experts, router_weights * self.scale)

    def _within_best_groups(self, ranking: Array) -> Array:
        if self.top_groups == self.num_groups:
            return ranking
        by_group = ranking.reshape(len(ranking), self.num_groups, -1)
        best, _ = lax.top_k(by_group, 1 if self.scoring == "softmax" else 2)
        _, groups = lax.top_k(best.sum(axis=2), self.top_groups)
        is_kept = (groups[:, :, None] == jnp.arange(self.num_groups)).any(axis=1)
        return jnp.where(is_kept[..., None], by_group, -jnp.inf).reshape(ranking.shape)
