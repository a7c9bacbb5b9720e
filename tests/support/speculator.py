"""MLP speculators in IBM's layout, and their logits in float64 NumPy."""

import json

import numpy as np
from safetensors.numpy import save_file
from scipy.special import erf


def random_tensors(vocab, hidden_size, inner, stages, tied):
    rng, tensors = np.random.default_rng(0), {}
    for stage in range(stages):
        shapes = {
            "emb.{}.weight": (vocab, inner),
            "head.{}.weight": (vocab, inner),
            "proj.{}.weight": (inner, inner if stage else hidden_size),
            "ln.{}.weight": (inner,),
            "ln.{}.bias": (inner,),
        }
        for name, shape in shapes.items():
            is_shared = tied and stage > name.startswith("proj")
            fresh = rng.normal(0, 0.3, shape).astype("f4")
            tensors[name.format(stage)] = tensors[name.format(stage - 1)] if is_shared else fresh
    return tensors


def save(folder, tensors, prefix="", **config):
    vocab, inner = tensors["emb.0.weight"].shape
    folder.mkdir()
    sizes = {"vocab_size": vocab, "inner_dim": inner, "emb_dim": tensors["proj.0.weight"].shape[1]}
    config = {"model_type": "mlp_speculator", "n_predict": len(tensors) // 5} | sizes | config
    (folder / "config.json").write_text(json.dumps(config))
    unique = {id(array): (prefix + name, array) for name, array in reversed(tensors.items())}
    save_file(dict(unique.values()), folder / "model.safetensors")
    return folder


def logits(tensors, state, token, scale_input):
    def rms(x):
        return x / np.sqrt((x**2).mean() + 1e-6)

    stages, inner = len(tensors) // 5, len(tensors["ln.0.bias"])
    a = 0.5 ** (0.5 / stages)
    e = np.sqrt((1 - a * a) * inner / 2)
    s, rows = np.float64(rms(state) / np.sqrt(2) if scale_input else state), []
    for i in range(stages):
        u = tensors[f"proj.{i}.weight"] @ s + e / a * tensors[f"emb.{i}.weight"][token]
        u = rms(u) * tensors[f"ln.{i}.weight"] + tensors[f"ln.{i}.bias"]
        s = u * (1 + erf(u / np.sqrt(2))) / 2
        rows.append(tensors[f"head.{i}.weight"] @ s)
        token = rows[-1].argmax()
    return np.array(rows)
