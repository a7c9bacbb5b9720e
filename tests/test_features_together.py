"""Random combinations of features against the plain forward pass.

Compiling takes most of the time, so each seed draws one model on its devices, and then several
pools, chunk sizes and sets of requests. `SEEDS=0:50 pytest` with this file runs those seeds.
"""

import os
import random
from dataclasses import replace
from itertools import islice

import numpy as np
import pytest

from jaxinfer import Prompt, SamplingParams
from jaxinfer.config import EngineConfig
from jaxinfer.engine import Engine
from jaxinfer.outputs import finished_samples
from jaxinfer.verify.plain_reference import PlainReference
from jaxinfer.verify.subject import Subject
from tests.support import models, speculator, tokenizers
from tests.support.families import FAMILIES

TOLERANCE = 3e-3
SEEDS = range(*map(int, os.environ.get("SEEDS", "1:2").split(":")))
DRAWS_A_SEED = 5
PATTERNS = [
    {"pattern": "a_shape", "sinks": 1, "local": 1},
    {"pattern": "block_sparse", "blocks": 1},
    {"pattern": "vertical_slash", "vertical": 1, "slash": 1},
    {"pattern": "xattention", "threshold": 0.3},
]


def draw_engine(rng, folder):
    family = FAMILIES[rng.choice(list(FAMILIES))] | {"max_position_embeddings": 400}
    model = models.random_model(**family)
    shape, sparse = model.config, rng.random() < 0.25
    settings = {
        "model": models.save(model, folder / "model"),
        "quantization": rng.choice([None, None, "int4", "int8"]),
        "tensor_parallel_size": rng.choice([1, 1, 2, 4]),
        "data_parallel_size": rng.choice([1, 1, 1, 2]),
        "block_size": rng.choice([4, 16] if sparse else [1, 3, 4, 16]),
        "max_num_batched_tokens": 128 if sparse else rng.choice([7, 16, 16]),
        "max_num_seqs": rng.choice([2, 2, 4]),
    }
    if sparse:
        settings["sparse_attention"] = rng.choice(PATTERNS) | {"min_tokens": 140, "segment": 128}
    drafts = {"num_speculative_tokens": rng.choice([1, 3]), "disable_by_batch_size": 3}
    match rng.choice([None, None, "ngram", "itself", "another", "mlp"]):
        case "ngram":
            settings["speculative_config"] = drafts | {"method": "ngram", "prompt_lookup_min": 1}
        case "itself":
            settings["speculative_config"] = drafts | {"model": settings["model"]}
        case "another":
            draft = models.random_model(max_position_embeddings=400, num_hidden_layers=1)
            settings["speculative_config"] = drafts | {
                "model": models.save(draft, folder / "draft")
            }
        case "mlp":
            tensors = speculator.random_tensors(models.VOCAB, shape.hidden_size, 16, 3, False)
            settings["speculative_config"] = drafts | {
                "model": speculator.save(folder / "mlp", tensors)
            }
    return EngineConfig(**settings)


def draw_scheduler(rng, subject):
    """A new one over the compiled steps, which uses part of their pool and of their tokens."""
    llm, layout, shapes = subject.llm, subject.layout, subject.layout.shapes
    tokens = rng.choice([272, 400, 2000] if shapes.segment else [16, 32, 48, 96, 1000])
    pages = {w: min(n, tokens // shapes.page_size) for w, n in layout.pages_by_window.items()}
    shapes = replace(shapes, max_tokens=rng.randint(shapes.max_sequences, shapes.max_tokens))
    llm._engine = Engine(replace(layout, shapes=shapes, pages_by_window=pages), llm._engine.runners)
    capacity = llm._engine.replicas[0].scheduler.cache.longest_sequence
    subject.intake._pool_capacity = capacity or shapes.max_length
    subject.intake._prefix_caching = rng.random() < 0.8
    subject.longest = subject.intake.longest_output(Prompt([]))


def draw_requests(rng, subject, count):
    """They share stems, and repeat themselves so that n-grams match."""
    longest = min(subject.longest - 2, 300 if subject.config.sparse_attention else 50)
    words = rng.sample(range(8, tokenizers.SIZE), 12)
    stems = [rng.choices(words, k=longest) for _ in range(2)]
    for _ in range(count):
        length = rng.randint(1, longest)
        shared = rng.choice([0, length // 2, length, length])
        tokens = rng.choice(stems)[:shared] + rng.choices(words, k=length - shared)
        yield (
            Prompt(tokens),
            SamplingParams(
                n=rng.choice([1, 1, 3]),
                temperature=rng.choice([0, 0, 1]),
                top_p=rng.choice([1, 0.8]),
                seed=rng.randrange(100),
                max_tokens=rng.randint(1, 24),
                ignore_eos=True,
                logprobs=2,
                prompt_logprobs=rng.choice([None, None, 1]),
            ),
        )


@pytest.mark.parametrize("seed", SEEDS)
def test_any_combination_gives_the_plain_forward_passs_logprobs(seed, tmp_path):
    rng = random.Random(seed)
    config = draw_engine(rng, tmp_path)
    print(config.model_dump(exclude_unset=True))
    subject = Subject(config)
    reference = PlainReference(subject.checkpoint)
    for _ in range(DRAWS_A_SEED):
        draw_scheduler(rng, subject)
        check_requests(rng, subject, reference)


def check_requests(rng, subject, reference):
    llm = subject.llm
    prompts, params = zip(*draw_requests(rng, subject, 7), strict=True)

    doomed, kept = llm.stream(prompts[4:], params[4:]), llm.stream(prompts[:6], params[:6])
    next(doomed)
    deltas = list(islice(kept, rng.randrange(12)))
    doomed.close()
    finished = list(finished_samples([*deltas, *kept]))
    assert llm.stats().pages_in_use == 0
    assert len(finished) == sum(own.n for own in params[:6])

    for request, sample in finished:
        prompt, own = request.prompt_token_ids, params[int(request.request_id)]
        assert (sample.finish_reason, sample.error) == ("length", None)
        assert len(sample.token_ids) == min(own.max_tokens, subject.longest - len(prompt))
        masks = None
        if subject.is_sparse(len(prompt)):
            with subject.traced() as trace:
                subject.generate([Prompt(prompt)], SamplingParams(max_tokens=1, temperature=0))
            masks = trace.masks()
        expected = reference(prompt + sample.token_ids, masks)
        reported = (request.prompt_logprobs or [None] * len(prompt))[1:] + sample.logprobs
        for position, entries in enumerate(reported):
            if entries:
                found = [entry.logprob for entry in entries.values()]
                wanted = expected.logprobs(position, list(entries))
                np.testing.assert_allclose(found, wanted, atol=TOLERANCE, err_msg=f"at {position}")
        if not own.temperature:
            logits = expected.logits[len(prompt) - 1 : -1, : tokenizers.SIZE]
            chosen = logits[np.arange(len(logits)), sample.token_ids]
            np.testing.assert_allclose(chosen, logits.max(axis=1), atol=TOLERANCE)
