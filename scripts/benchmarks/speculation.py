"""Measures speculation's speed-up and acceptance rate for one sequence. The engines take turns.

python -m scripts.benchmarks.speculation
"""

import argparse
import statistics
import time

from jaxinfer import LLM, SamplingParams

CODE = '''def read_scores(path):
    """Return the score of each student in the file."""
    scores = {}
    with open(path) as file:
        for line in file:
            name, value = line.strip().split(",")
            scores[name] = float(value)
    return scores


def print_ranking(path, count=3):
    """Print the students with the highest scores."""
    scores = read_scores(path)
    ranking = sorted(scores, key=scores.get, reverse=True)
    for place, name in enumerate(ranking[:count], start=1):
        print(place, name, scores[name])
'''
TASKS = {
    "copy and edit": f"Rename read_scores to load_scores. Reply with the code only.\n\n{CODE}",
    "free writing": "Write a story about a lighthouse keeper.",
}


def answer(llm: LLM, task: str, params: SamplingParams) -> tuple[float, list[int]]:
    """Returns the tokens per second after the first token, and the tokens."""
    tokens: list[int] = []
    start = 0.0
    for delta in llm.stream([{"role": "user", "content": task}], params):
        if not tokens:
            start = time.perf_counter()
        tokens += delta.outputs[0].token_ids
    return (len(tokens) - 1) / (time.perf_counter() - start), tokens


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--draft", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--temperatures", type=float, nargs="+", default=[0.0])
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--proposers", nargs="+", default=["n-gram", "draft"])
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    options = parser.parse_args()

    proposers = {"plain": None, "n-gram": {"method": "ngram"}, "draft": {"model": options.draft}}
    settings = {"dtype": options.dtype, "max_model_len": 512, "max_num_seqs": 1}
    engines = {
        name: LLM(options.model, speculative_config=proposers[name], **settings)
        for name in ("plain", *options.proposers)
    }
    for llm in engines.values():
        # This compiles the steps. The bias makes sure that there are drafts, and that they pass.
        for temperature in options.temperatures:
            params = SamplingParams(temperature=temperature, max_tokens=12, logit_bias={100: 99})
            llm.generate([100] * 8, params, use_tqdm=False)
    for temperature in options.temperatures:
        params = SamplingParams(temperature=temperature, seed=0, max_tokens=options.tokens)
        for name in options.tasks:
            title = f"{name} at temperature {temperature}"
            compare(title, engines, TASKS[name], params, options.rounds)


def compare(
    title: str, engines: dict[str, LLM], task: str, params: SamplingParams, num_rounds: int
) -> None:
    before = {name: llm.stats() for name, llm in engines.items()}
    rounds = [
        {n: answer(llm, task, params) for n, llm in engines.items()} for _ in range(num_rounds)
    ]
    speed = statistics.median(results["plain"][0] for results in rounds)
    print(f"{title}: {len(rounds[0]['plain'][1])} tokens, {speed:.2f} a second")
    for name in list(engines)[1:]:
        ratios = [results[name][0] / results["plain"][0] for results in rounds]
        same = all(results[name][1] == results["plain"][1] for results in rounds)
        after = engines[name].stats()
        accepted = (after.accepted_tokens - before[name].accepted_tokens) // num_rounds
        drafted = (after.drafted_tokens - before[name].drafted_tokens) // num_rounds
        print(
            f"  {name}: {statistics.median(ratios):.2f} times as fast ({min(ratios):.2f} to "
            f"{max(ratios):.2f}), {accepted} of {drafted} drafts accepted, same tokens: {same}",
            flush=True,
        )


if __name__ == "__main__":
    main()
