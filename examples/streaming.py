"""Print an answer as it is generated."""

from jaxinfer import LLM, SamplingParams

llm = LLM("HuggingFaceTB/SmolLM2-135M-Instruct")
messages = [{"role": "user", "content": "Tell me a short story."}]
params = SamplingParams(temperature=0, max_tokens=48)

# Each delta holds only the text that is new since the last one.
for delta in llm.stream(messages, params):
    print(delta.outputs[0].text, end="", flush=True)
print()
