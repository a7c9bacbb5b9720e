"""From a config to a running engine. Whatever can be refused is refused before weights load."""

import logging
from dataclasses import dataclass

from jaxinfer.checkpoint.checkpoint import Checkpoint
from jaxinfer.checkpoint.files import ModelFiles
from jaxinfer.config import EngineConfig
from jaxinfer.engine import Engine
from jaxinfer.intake import Intake
from jaxinfer.runner.attention_backend import choose_backend
from jaxinfer.runner.devices import configure_jax, make_mesh, on_cpu
from jaxinfer.runner.runner import Runner
from jaxinfer.runner.shapes import StepShapes
from jaxinfer.text.tokenizer import Tokenizer, has_tokenizer

logger = logging.getLogger(__name__)


@dataclass
class Started:
    config: EngineConfig  # with what the model and the device decided filled in
    checkpoint: Checkpoint
    intake: Intake
    engine: Engine


def start(config: EngineConfig) -> Started:
    checkpoint = Checkpoint(config)
    spec = checkpoint.spec
    tokenizer = _load_tokenizer(config, checkpoint)
    configure_jax(config.gpu_memory_utilization)
    mesh = make_mesh(config.tensor_parallel_size)
    shapes = StepShapes.from_config(config, spec.max_length, on_cpu(mesh))
    backend = choose_backend(config.attention_backend, spec, mesh, shapes.page_size)

    real_ids = tokenizer.vocabulary.ids if tokenizer else range(spec.vocab_size)
    spec, weights = checkpoint.load(mesh)
    runner = Runner(config, spec, weights, mesh, shapes, backend, real_ids)
    engine = Engine([runner])

    capacity = engine.replicas[0].scheduler.cache.longest_sequence
    if capacity is not None and capacity + 1 < spec.max_length:
        logger.warning(
            "the KV pool holds %d tokens, fewer than max_model_len (%d): longer prompts are "
            "refused and outputs end there. The full length needs kv_cache_memory_bytes=%d; on "
            "GPUs, a higher gpu_memory_utilization or tensor_parallel_size also gives more",
            capacity, spec.max_length, runner.sizer.bytes_for(1),
        )  # fmt: skip
    intake = Intake(
        tokenizer,
        spec.vocab_size,
        checkpoint.stop_ids,
        spec.max_length,
        capacity,
        config.enable_prefix_caching,
        config.seed,
    )
    decided = {
        "revision": checkpoint.files.revision,
        "dtype": spec.dtype,
        "max_model_len": spec.max_length,
        "max_num_seqs": shapes.max_sequences,
        "max_num_batched_tokens": shapes.max_tokens,
        "block_size": shapes.page_size,
    }
    return Started(config.model_copy(update=decided), checkpoint, intake, engine)


def _load_tokenizer(config: EngineConfig, checkpoint: Checkpoint) -> Tokenizer | None:
    folder = ModelFiles(config.tokenizer).folder if config.tokenizer else checkpoint.files.folder
    if not has_tokenizer(folder) and not config.tokenizer and not config.chat_template:
        return None
    return Tokenizer(folder, checkpoint.spec.max_length, config.chat_template)
