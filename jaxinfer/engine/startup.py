"""From a config to a running engine. Whatever can be refused is refused before weights load."""

import logging
import zlib
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import chain
from typing import Any

import jax

from jaxinfer.checkpoint.checkpoint import Checkpoint
from jaxinfer.checkpoint.hub import ModelFiles
from jaxinfer.config import Cluster, EngineConfig
from jaxinfer.config.sparse import SparseAttention
from jaxinfer.engine.cluster.engines import Follower, Leader
from jaxinfer.engine.cluster.hosts import LEADER, Hosts, join
from jaxinfer.engine.engine import Engine
from jaxinfer.engine.input_processor import InputProcessor
from jaxinfer.engine.layout import Layout
from jaxinfer.runner.attention_backend import choose_backend
from jaxinfer.runner.compilation_cache import use_compilation_cache
from jaxinfer.runner.devices import (
    configure_jax,
    has_bfloat16,
    hosts_of,
    make_meshes,
    on_cpu,
    plain_jax,
)
from jaxinfer.runner.host_memory import require_host_memory
from jaxinfer.runner.invariance import InvariantRunner
from jaxinfer.runner.matmul_backend import choose_matmul_backend
from jaxinfer.runner.pool_size import PoolSizer
from jaxinfer.runner.runner import Runner
from jaxinfer.runner.shapes import StepShapes
from jaxinfer.sparse.plan import SparsePlan, make_plan, try_out
from jaxinfer.speculation.from_config import Drafter
from jaxinfer.text.tokenizer import Tokenizer
from jaxinfer.text.tokenizer_files import has_tokenizer
from jaxinfer.utils.errors import first_line
from pallas_kernels import Backend

logger = logging.getLogger(__name__)


@dataclass
class Started:
    config: EngineConfig  # with what the model and the devices decided filled in
    checkpoint: Checkpoint
    input_processor: InputProcessor
    engine: Engine


def start(config: EngineConfig) -> Started:
    configure_jax(config.gpu_memory_utilization)
    hosts = join(config.distributed)
    if not hosts:  # JAX caches on host 0 alone, and the others would wait for it to compile too
        use_compilation_cache()
    with plain_jax(), hosts.together(mid_step=False) if hosts else nullcontext():
        if hosts:
            hosts.agree(config.model_dump(mode="json", exclude={"distributed"}))
        checkpoint = Checkpoint(config, has_bfloat16())
        tokenizer = _load_tokenizer(config, checkpoint)
        sparse = (
            make_plan(config.sparse_attention, checkpoint.spec) if config.sparse_attention else None
        )
        drafter = None
        if config.speculative_config:
            drafter = Drafter(config, checkpoint.spec, tokenizer, jax.default_backend() == "cpu")
        if hosts:
            hosts.agree(_fingerprint(config, checkpoint, tokenizer, sparse))
            hosts.agree({"the draft": drafter and drafter.settings.model_dump()})
        try:
            engine = _make_engine(config, checkpoint, tokenizer, sparse, drafter, hosts)
        except (jax.errors.JaxRuntimeError, ValueError) as error:
            if "RESOURCE_EXHAUSTED" not in str(error):
                raise
            raise ValueError(
                f"the model and its KV pool do not fit ({first_line(error)}); raise "
                "tensor_parallel_size, lower kv_cache_memory_bytes, or free the devices"
            ) from None

    spec, shapes = engine.layout.spec, engine.layout.shapes
    sparse_settings = _with_min_tokens(config.sparse_attention, sparse, engine.layout)
    input_processor = InputProcessor(
        tokenizer,
        spec.vocab_size,
        checkpoint.stop_ids,
        spec.max_length,
        _pool_capacity(engine),
        config.enable_prefix_caching,
        config.seed,
        sparse_settings,
    )
    decided: dict[str, Any] = {
        "revision": checkpoint.files.revision,
        "dtype": spec.dtype,
        "max_model_len": spec.max_length,
        "max_num_seqs": shapes.max_sequences,
        "max_num_batched_tokens": max(
            shapes.max_tokens, sparse_settings.segment if sparse_settings else 0
        ),
        "sparse_attention": sparse_settings,
        "speculative_config": drafter and drafter.settings,
        "block_size": shapes.page_size,
        "distributed": hosts and Cluster(num_processes=hosts.count, process_id=hosts.index),
    }
    return Started(config.model_copy(update=decided), checkpoint, input_processor, engine)


def _make_engine(
    config: EngineConfig,
    checkpoint: Checkpoint,
    tokenizer: Tokenizer | None,
    sparse: SparsePlan | None,
    drafter: Drafter | None,
    hosts: Hosts | None,
) -> Engine:
    def from_every_host(value: Any) -> list[Any]:
        return hosts.gather(value) if hosts else [value]

    devices = jax.devices() if hosts else jax.local_devices()
    meshes = make_meshes(devices, config.tensor_parallel_size, config.data_parallel_size)
    spec = checkpoint.spec
    shapes = StepShapes.from_config(config, spec.max_length, on_cpu(meshes[0]))
    if on_cpu(meshes[0]):
        pools = (config.kv_cache_memory_bytes or 0) * config.tensor_parallel_size
        copies = len(meshes) / jax.process_count() if hosts else len(meshes)
        require_host_memory(spec, bool(checkpoint.quantization), pools, copies)
    if drafter:
        shapes = drafter.extend(shapes, meshes)
    if own := config.sparse_attention and config.sparse_attention.custom_pattern():
        try_out(own, spec, shapes.segment_buckets, shapes.page_size, shapes.max_pages)
    asked = config.attention_backend
    backend, matmul_backend = _backends(asked, checkpoint, shapes.page_size, bool(sparse), hosts)
    for_draft: tuple[Backend, Backend] = ("xla", "xla")
    if drafter and drafter.checkpoint and (backend, matmul_backend) != for_draft:
        for_draft = _backends(asked, drafter.checkpoint, shapes.page_size, False, hosts)

    if config.kv_cache_memory_bytes:  # A pool that is too small is refused before weights load.
        PoolSizer(spec, shapes, meshes[0].shape).pages(config.kv_cache_memory_bytes)

    real_ids = tokenizer.vocabulary.ids if tokenizer else range(spec.vocab_size)
    loaded = {
        number: checkpoint.load(mesh, matmul_backend, on_cpu(mesh))
        for number, mesh in enumerate(meshes)
        if jax.process_index() in hosts_of(mesh)
    }

    def make_runners(shapes: StepShapes) -> tuple[dict[int, Runner], dict[int | None, int]]:
        kind = InvariantRunner if config.deterministic else Runner
        runners = {
            number: kind(config, *model, meshes[number], shapes, backend, real_ids, sparse)
            for number, model in loaded.items()
        }
        for runner in runners.values():
            runner.proposer = drafter.make(runner, real_ids, *for_draft) if drafter else None
        budget = config.kv_cache_memory_bytes
        if budget is None:
            budgets = from_every_host([runner.pool_budget() for runner in runners.values()])
            budget = min(chain.from_iterable(budgets))
        pages = PoolSizer(spec, shapes, meshes[0].shape).pages(budget)
        for runner in runners.values():
            runner.allocate(pages)
        return runners, pages

    runners, pages = make_runners(shapes)
    if config.deterministic and not all(from_every_host(_references_hold(runners))):
        logger.warning(
            "a token's result depends on its row in a step, or the model gives NaN on every probe, "
            "so to stay deterministic each step takes one token, which is slow; another dtype, "
            "fewer devices or a newer JAX may avoid that, and deterministic=False does"
        )
        shapes = shapes.with_only_size(1)
        runners.clear()  # Their pools must be freed first.
        runners, pages = make_runners(shapes)

    held = max(from_every_host(max((run.weight_bytes for run in runners.values()), default=0)))
    spec = runners[min(runners)].spec if runners else spec
    layout = Layout(spec, shapes, backend, meshes, pages, held)
    if not hosts:
        return Engine(layout, runners)
    return (Leader if hosts.index == LEADER else Follower)(layout, runners, hosts)


def _references_hold(runners: dict[int, Runner]) -> bool:
    return all(
        own.reference_holds() for own in runners.values() if isinstance(own, InvariantRunner)
    )


def _backends(
    asked: str, checkpoint: Checkpoint, page_size: int, sparse: bool, hosts: Hosts | None
) -> tuple[Backend, Backend]:
    """For attention and for quantized matmuls. A kernel runs on every host or on none."""

    def agreed(own: Backend) -> Backend:
        return "xla" if hosts and "xla" in hosts.gather(own) else own

    spec, device = checkpoint.spec, jax.local_devices()[0]
    attention = choose_backend(asked, spec, device, page_size, sparse)
    if hosts and attention == "interpret":
        raise ValueError(
            "attention_backend='pallas' cannot run: the interpreter needs a single host"
        )
    if not checkpoint.quantization:
        return agreed(attention), "xla"
    return agreed(attention), agreed(choose_matmul_backend(asked, spec.dtype, device))


def _load_tokenizer(config: EngineConfig, checkpoint: Checkpoint) -> Tokenizer | None:
    folder = ModelFiles(config.tokenizer).folder if config.tokenizer else checkpoint.files.folder
    if not has_tokenizer(folder) and not config.tokenizer and not config.chat_template:
        return None
    return Tokenizer(
        folder, checkpoint.spec.max_length, config.chat_template, config.special_tokens_in_messages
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
    return {f"config.json's {key}": value for key, value in checkpoint.settings.items()} | {
        "the model's revision": checkpoint.files.revision,
        "the tokenizer's size": tokenizer and len(tokenizer.vocabulary.ids),
        "the heads' sparse budgets": sparse and zlib.crc32(repr(sparse.budgets).encode()),
        "the pattern's source": config.sparse_attention
        and config.sparse_attention.custom_pattern_hash(),
        "the version of JAX": jax.__version__,
    }


def _pool_capacity(engine: Engine) -> int | None:
    layout, capacity = engine.layout, engine.replicas[0].scheduler.cache.longest_sequence
    if capacity is not None and capacity + 1 < layout.spec.max_length:
        needed = PoolSizer(layout.spec, layout.shapes, layout.meshes[0].shape).bytes_for(1)
        logger.warning(
            "the KV pool holds %d tokens, fewer than max_model_len (%d): longer prompts are "
            "refused and outputs end there. The full length needs kv_cache_memory_bytes=%d; on "
            "GPUs, a higher gpu_memory_utilization or tensor_parallel_size also gives more",
            capacity, layout.spec.max_length, needed,
        )  # fmt: skip
    return capacity
