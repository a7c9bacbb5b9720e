"""Run two replicas of a model, each sharded over two devices.

Without four GPUs: JAX_NUM_CPU_DEVICES=4 python examples/many_devices.py
"""

from jaxinfer import LLM, SamplingParams

llm = LLM("HuggingFaceTB/SmolLM2-135M-Instruct", tensor_parallel_size=2, data_parallel_size=2)
stats = llm.stats()
print(f"{len(stats.devices)} devices, {stats.weight_bytes_per_device >> 20} MiB of weights on each")

prompts = ["The capital of France is", "The capital of Japan is"]
params = SamplingParams(temperature=0, max_tokens=8, stop=".")

results = llm.generate(prompts, params)
for result in results:
    print(result.prompt + result.outputs[0].text)
