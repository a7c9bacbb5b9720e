"""Turns a model's files into a `ModelSpec` and a sharded tree of weights.

Start at `checkpoint.py`, which takes these steps:

1. `hub.py` finds the files, in a folder or on the Hugging Face hub.
2. `model_config.py` turns config.json into the spec.
3. `safetensors_files.py` lists the stored tensors without reading them.
4. `transformers_layout.py` matches them to the weights that the spec describes, with `parts.py`.
5. `sources.py` reads one weight at a time and places it on the devices.

`quantized/` does the last two steps for quantized weights.
"""
