"""From a config to a running engine. Whatever can be refused is refused before weights load."""

import logging
import zlib
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax

from jaxinfer.checkpoint.adapters.peft_files import split_off_adapter
from jaxinfer.checkpoint.checkpoint import Checkpoint
from jaxinfer.checkpoint.hub import ModelFiles
from jaxinfer.config import Cluster, EngineConfig
from jaxinfer.config.sparse import SparseAttention
from jaxinfer.engine.adapters import Adapters
from jaxinfer.engine.builder import EngineBuilder
from jaxinfer.engine.cache_use import CacheMeter
from jaxinfer.engine.cluster.hosts import join
from jaxinfer.engine.engine import Engine
from jaxinfer.engine.extras_input import ExtrasInput
from jaxinfer.engine.input_processor import InputProcessor
from jaxinfer.engine.layout import Layout
from jaxinfer.model.sharding import on_cpu
from jaxinfer.runner.compilation_cache import use_compilation_cache
from jaxinfer.runner.devices import configure_jax, has_bfloat16, plain_jax
from jaxinfer.runner.pool_size import PoolSizer
from jaxinfer.scoring.user_code import is_code, located, source_hashes
from jaxinfer.sparse.plan import SparsePlan, make_plan
from jaxinfer.speculation.from_config import ProposerFactory
from jaxinfer.text.tokenizer import Tokenizer
from jaxinfer.text.tokenizer_files import has_tokenizer
from jaxinfer.utils.errors import first_line

logger = logging.getLogger(__name__)


@dataclass
class Started:
    config: EngineConfig  # What the model and the devices decided is filled in.
    checkpoint: Checkpoint
    input_processor: InputProcessor
    engine: Engine
    adapters: Adapters


def start(requested: EngineConfig) -> Started:
    config, adapter_files = split_off_adapter(requested)
    configure_jax(config.gpu_memory_utilization)
    hosts = join(config.distributed)
    if not hosts:  # JAX caches on host 0 alone, and the others would wait for it to compile too.
        use_compilation_cache()
    with plain_jax(), hosts.together(mid_step=False) if hosts else nullcontext():
        if hosts:
            hosts.agree(config.model_dump(mode="json", exclude={"distributed"}))
        checkpoint = Checkpoint(config, has_bfloat16())
        tokenizer = load_tokenizer(config, checkpoint)
        adapters = Adapters(config, checkpoint, adapter_files)
        sparse = (
            make_plan(config.sparse_attention, checkpoint.spec) if config.sparse_attention else None
        )
        proposer_factory = None
        if config.speculative_config:
            proposer_factory = ProposerFactory(
                config, checkpoint, tokenizer, jax.default_backend() == "cpu"
            )
        if hosts:
            hosts.agree(_fingerprint(config, checkpoint, tokenizer, sparse))
            hosts.agree({"the adapter": adapters.default and adapters.default.digest})
            hosts.agree({"the draft": proposer_factory and proposer_factory.settings.model_dump()})
        try:
            engine = EngineBuilder(
                config, checkpoint, tokenizer, sparse, proposer_factory, hosts, adapters.source
            ).build()
        except (jax.errors.JaxRuntimeError, ValueError) as error:
            if "RESOURCE_EXHAUSTED" not in str(error):
                raise
            raise ValueError(
                f"the model and its KV pool do not fit ({first_line(error)}); raise "
                "tensor_parallel_size, lower kv_cache_memory_bytes, or free the devices"
            ) from None

    _warn_of_few_states(config, engine.layout)
    spec = engine.layout.spec
    shapes = engine.layout.shapes
    sparse_settings = _with_min_tokens(config.sparse_attention, sparse, engine.layout)
    reasoning_format = tokenizer and tokenizer.reasoning_format
    decided: dict[str, Any] = {
        "reasoning_parser": reasoning_format.name if reasoning_format else "none",
        "revision": (adapter_files or checkpoint.files).revision,
        "enable_lora": config.enable_lora,
        "max_lora_rank": adapters.source.max_rank if adapters.source else config.max_lora_rank,
        "dtype": spec.dtype,
        "max_model_len": spec.max_length,
        "max_num_seqs": shapes.max_sequences,
        "max_num_batched_tokens": max(
            shapes.max_tokens, sparse_settings.segment if sparse_settings else 0
        ),
        "sparse_attention": sparse_settings,
        "speculative_config": proposer_factory and proposer_factory.settings,
        "block_size": shapes.page_size,
        "distributed": hosts and Cluster(num_processes=hosts.count, process_id=hosts.index),
    }
    in_effect = requested.model_copy(update=decided)
    input_processor = InputProcessor(
        tokenizer,
        spec.vocab_size,
        checkpoint.stop_ids,
        spec.max_length,
        _pool_capacity(engine),
        engine.replicas[0].scheduler.cache.longest_after,
        in_effect,
        ExtrasInput(len(spec.layers), spec.hidden_size, engine.layout.extras_limits.hidden_states),
        has_other_hosts=bool(hosts and hosts.count > 1),
        cache_use=CacheMeter(spec, shapes.page_size).after_prompt,
    )
    return Started(in_effect, checkpoint, input_processor, engine, adapters)


def load_tokenizer(config: EngineConfig, checkpoint: Checkpoint) -> Tokenizer | None:
    folder = checkpoint.files.folder
    if name := config.own_tokenizer:
        folder = ModelFiles(name, config.tokenizer_revision, config.download_dir).folder
    elif not has_tokenizer(folder) and not config.chat_template:
        return None
    return Tokenizer(
        folder,
        checkpoint.spec.max_length,
        config.chat_template,
        config.special_tokens_in_messages,
        config.default_chat_template_kwargs,
        config.reasoning_parser,
        config.tool_call_parser,
        config.chat_template_date,
    )


def _with_min_tokens(
    settings: SparseAttention | None, plan: SparsePlan | None, layout: Layout
) -> SparseAttention | None:
    if not settings or not plan:
        return None
    least = settings.min_tokens
    if least is None:
        least = plan.default_min_tokens(on_cpu(layout.meshes[0]))
    if least >= layout.spec.max_length:
        logger.warning(
            "every prompt will run dense: sparse_attention's min_tokens is %d, and max_model_len "
            "is %d",
            least, layout.spec.max_length,
        )  # fmt: skip
    return settings.model_copy(update={"min_tokens": least})


def _fingerprint(
    config: EngineConfig,
    checkpoint: Checkpoint,
    tokenizer: Tokenizer | None,
    sparse: SparsePlan | None,
) -> dict[str, Any]:
    """One name can stand for different files on different hosts."""
    scoring_method = config.kv_compression and config.kv_compression.method
    return {f"config.json's {key}": value for key, value in checkpoint.hf_config.items()} | {
        "the model's revision": checkpoint.files.revision,
        "the tokenizer's size": tokenizer and len(tokenizer.vocabulary.ids),
        "the heads' sparse budgets": sparse and zlib.crc32(repr(sparse.budgets).encode()),
        "the pattern's source": config.sparse_attention
        and config.sparse_attention.custom_pattern_hash(),
        "the source of the family, the hook and the scoring function": source_hashes(
            located(code, [Path.cwd()])
            for code in (config.family, config.layer_hook, scoring_method)
            if is_code(code)
        ),
        "the version of JAX": jax.__version__,
    }


def _warn_of_few_states(config: EngineConfig, layout: Layout) -> None:
    """Each running sequence of a hybrid model needs a state, and so does each of its drafts."""
    wanted = max(config.max_num_seqs or 0, 1 + layout.shapes.draft_tokens)
    if 0 < layout.num_states < wanted:
        logger.warning(
            "the KV pool holds %d recurrent states, and max_num_seqs or speculation needs %d; "
            "raise kv_cache_memory_bytes, or lower max_model_len",
            layout.num_states, wanted,
        )  # fmt: skip


def _pool_capacity(engine: Engine) -> int | None:
    layout = engine.layout
    cache = engine.replicas[0].scheduler.cache
    capacity = cache.longest_sequence
    if capacity is not None and capacity + 1 < layout.spec.max_length:
        outputs = " and outputs end there"
        if layout.shapes.cut_plan:
            outputs = ", since kv_compression needs the rest of the pool for a cut's new pages"
        needed = PoolSizer(layout.spec, layout.shapes, layout.meshes[0].shape).bytes_for(1)
        logger.warning(
            "the KV pool holds %d tokens, fewer than max_model_len (%d): longer prompts are "
            "refused%s. The full length needs kv_cache_memory_bytes=%d; on "
            "GPUs, a higher gpu_memory_utilization or tensor_parallel_size also gives more",
            capacity, layout.spec.max_length, outputs, needed,
        )  # fmt: skip
    return capacity
