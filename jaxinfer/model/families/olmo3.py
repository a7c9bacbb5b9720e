"""OLMo 3: OLMo 2 with a sliding window in most layers."""

from jaxinfer.model.families import olmo2
from jaxinfer.model.family import Family

FAMILY = Family("olmo3", "Olmo3ForCausalLM", olmo2.TENSOR_NAMES, olmo2.make_layer)
