"""Answer a batch of conversations, with two seeded samples for each."""

from jaxinfer import LLM, SamplingParams

llm = LLM("HuggingFaceTB/SmolLM2-135M-Instruct")
conversations = [
    [{"role": "user", "content": "What is the capital of France?"}],
    [{"role": "user", "content": "In one sentence, what is gravity?"}],
]
params = SamplingParams(n=2, temperature=0.7, seed=1, max_tokens=48)

results = llm.chat(conversations, params)
for conversation, result in zip(conversations, results, strict=True):
    print(conversation[-1]["content"])
    for sample in result.outputs:
        print(f"  [{sample.finish_reason}] {sample.text}")
