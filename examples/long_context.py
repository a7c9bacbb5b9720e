"""Find a pass key in about 4,000 tokens of filler, with sparse prefill."""

from jaxinfer import LLM, SamplingParams

FILLER = "The grass is green. The sky is blue. The sun is yellow. "
NEEDLE = "The pass key is 48213. Remember it. "

llm = LLM(
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    sparse_attention={
        "pattern": "vertical_slash",
        "vertical": 500,
        "slash": 160,
        "min_tokens": 1024,
    },
)
haystack = FILLER * (2000 // len(llm.tokenize(FILLER).token_ids))
question = f"{haystack}{NEEDLE}{haystack}\n\nWhat is the pass key?"

# Decoding is dense. With this prefix, the first digit has to come from the sparse prefill.
prompt = llm.tokenize([{"role": "user", "content": question}], answer_prefix="The pass key is ")
(result,) = llm.generate(prompt, SamplingParams(temperature=0, max_tokens=8))

print(f"prompt tokens:     {len(result.prompt_token_ids)}")
print(f"attention density: {result.attention_density:.2f}")
print(f"answer:            {result.outputs[0].text!r}")
