"""Searching each head's sparse pattern on sample text."""

import dataclasses
import logging
from typing import NamedTuple

import jax
import numpy as np
from tqdm import tqdm

from jaxinfer.checkpoint.checkpoint import Checkpoint
from jaxinfer.config import EngineConfig, SamplingParams
from jaxinfer.model.sharding import on_cpu
from jaxinfer.runner.attention_backend import choose_backend
from jaxinfer.runner.compilation_cache import use_compilation_cache
from jaxinfer.runner.devices import configure_jax, has_bfloat16, make_meshes
from jaxinfer.runner.runner import Runner
from jaxinfer.runner.shapes import StepShapes
from jaxinfer.scheduler.batch import Batch, Chunk, NewPages, NewSequence
from jaxinfer.sparse import search
from jaxinfer.sparse.head_file import format_budgets
from jaxinfer.sparse.plan import EMPTY_BUDGET, SparsePlan, head_counts
from jaxinfer.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

MIN_TOKENS = 512
DEFAULT_TOKENS = 32768
# More than any tokenizer takes on real text, so that a long file is not tokenized whole.
CHARACTERS_PER_TOKEN = 32


class Calibration(NamedTuple):
    file_text: str
    tokens: int
    density: float
    mass: np.ndarray  # [layers, heads]


def calibrate(
    config: EngineConfig, text: str, tokens: int | None, mass: float, density: float | None
) -> Calibration:
    """Aims at the density if there is one, and otherwise at the mass in every head."""
    config = config.model_copy(update={"kv_compression": None})  # It comes after the prefill.
    configure_jax(config.gpu_memory_utilization)
    use_compilation_cache()
    checkpoint = Checkpoint(config, has_bfloat16())
    sample = _sample(checkpoint, text, tokens)
    trials = search.Trials(search.candidates(len(sample)))
    pairs, masses = _measure(config, checkpoint, trials, sample)
    if density is None:
        choice = search.cheapest_with_mass(pairs, masses, mass)
    else:
        choice = search.best_within_density(pairs, masses, density)
    kept = search.of_choice(masses, choice)
    return Calibration(
        format_budgets([[trials.budgets[n] for n in layer] for layer in choice], kept.tolist()),
        len(sample),
        search.of_choice(pairs, choice).sum() / pairs[..., -1].sum(),
        kept,
    )


def _sample(checkpoint: Checkpoint, text: str, tokens: int | None) -> list[int]:
    longest = checkpoint.spec.max_length
    wanted = tokens or min(longest, DEFAULT_TOKENS)
    if wanted > longest:
        raise ValueError(f"{wanted} tokens are more than the model's context of {longest}")
    tokenizer = Tokenizer(checkpoint.files.folder, longest, None)
    sample = tokenizer.encode(text[: wanted * CHARACTERS_PER_TOKEN], any_length=True)[:wanted]
    if len(sample) < MIN_TOKENS:
        raise ValueError(
            f"the sample has {len(sample)} tokens, and the search needs {MIN_TOKENS}; "
            "check --text and --tokens"
        )
    if len(sample) < wanted:
        logger.warning("the text has only %d tokens, not %d", len(sample), wanted)
    return sample


def _measure(
    config: EngineConfig, checkpoint: Checkpoint, trials: search.Trials, sample: list[int]
) -> tuple[search.ByCandidate, search.ByCandidate]:
    """Runs the sample in the segments that an engine would cut it into."""
    (mesh,) = make_meshes(jax.local_devices(), config.tensor_parallel_size, 1)
    shapes = StepShapes.from_config(config, len(sample), on_cpu(mesh))
    shapes = dataclasses.replace(shapes, max_sequences=1)
    spec, weights = checkpoint.load(mesh)
    backend = choose_backend(config.attention_backend, spec, mesh.devices[0], shapes.page_size)
    num_heads = head_counts(spec).num_heads
    plan = SparsePlan(trials, [[EMPTY_BUDGET] * num_heads] * len(spec.layers))
    runner = Runner(config, spec, weights, mesh, shapes, backend, (), plan)
    runner.allocate(dict.fromkeys(spec.pools, shapes.max_pages))

    assert shapes.segment
    pages = list(range(shapes.max_pages))
    tables = [NewPages(0, pool, 0, pages) for pool in range(len(spec.pools))]
    sequence = NewSequence(0, SamplingParams(), extended_rope=spec.extends_rope(len(sample)))
    runner.update_slots(Batch(new_sequences=[sequence], new_pages=tables))
    pairs, mass = np.zeros((2, len(spec.layers), num_heads, len(trials.budgets)))
    for start in tqdm(range(0, len(sample), shapes.segment), unit="segment", disable=None):
        segment = sample[start : start + shapes.segment]
        batch = Batch(chunks=[Chunk(0, start, segment, sparse=True)])
        outputs = runner.launch_with(batch).outputs
        finite, measures = jax.device_get((outputs.finite, outputs.measures))
        if not finite.all():
            raise ValueError(f"the model gave NaN or inf in {spec.dtype}; try another dtype")
        pairs += measures.pairs
        mass += measures.mass * len(segment) / len(sample)
    return pairs, mass
