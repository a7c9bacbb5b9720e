"""How transformers names an MLP's and an expert layer's tensors, in most families."""

from jaxinfer.model.family import Ways


def mlp_names(ours: str, module: str) -> dict[str, Ways]:
    return {
        f"{ours}.gate_up": [
            (f"{module}.gate_proj.{{param}}", f"{module}.up_proj.{{param}}"),
            f"{module}.gate_up_proj.{{param}}",
        ],
        f"{ours}.down": [f"{module}.down_proj.{{param}}"],
    }


def expert_names(ours: str, module: str = "mlp.experts") -> dict[str, Ways]:
    """Experts are stored one by one, or stacked in one tensor."""
    one_by_one = mlp_names(ours, f"{module}.{{expert}}")
    return {
        f"{ours}.gate_up": [*one_by_one[f"{ours}.gate_up"], f"{module}.gate_up_proj"],
        f"{ours}.down": [*one_by_one[f"{ours}.down"], f"{module}.down_proj"],
    }
