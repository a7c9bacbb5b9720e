"""Rank texts by their log-likelihood, from the logprobs of their own tokens."""

from jaxinfer import LLM, RequestOutput, SamplingParams


def log_likelihood(result: RequestOutput) -> float:
    # The first token has no logprob, since nothing comes before it.
    pairs = zip(result.prompt_token_ids[1:], result.prompt_logprobs[1:], strict=True)
    return sum(logprobs[token_id].logprob for token_id, logprobs in pairs)


llm = LLM("HuggingFaceTB/SmolLM2-135M-Instruct")
texts = [f"The capital of France is {city}." for city in ("Berlin", "Paris", "Rome")]

# prompt_logprobs=0 asks for each token's own logprob, and for no alternatives.
results = llm.generate(texts, SamplingParams(prompt_logprobs=0, max_tokens=1))
scores = {result.prompt: log_likelihood(result) for result in results}
for text in sorted(scores, key=scores.get, reverse=True):
    print(f"{scores[text]:8.2f}  {text}")
