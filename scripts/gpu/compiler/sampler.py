"""Compiles Llama-3.1-8B's sampler for an H100, and counts its passes over the logits."""

import math
import re

import jax
from jax.sharding import Mesh

from jaxinfer.checkpoint.checkpoint import Checkpoint
from jaxinfer.config import EngineConfig, SamplingParams
from jaxinfer.model.sharding import MODEL_AXIS, sharding
from jaxinfer.runner import model_step, sampling_step
from jaxinfer.runner.programs import Compiler, named
from jaxinfer.runner.sampling_rows import list_rows
from jaxinfer.runner.shapes import StepShapes
from jaxinfer.sampling.chain import Stages, chains_for, cheapest_chain, stages_for
from jaxinfer.sampling.penalties import TokenHistory
from jaxinfer.scheduler.batch import Batch
from scripts.gpu.compiler.gpus import described

_INSTRUCTION = re.compile(
    r" *(?:ROOT )?%(?P<name>\S+) = (?P<type>.*?) (?P<kind>[a-z][\w-]*)\((?P<operands>[^)]*)\)"
)
_ARRAY = re.compile(r"([a-z]+)(\d*)\[([\d,]*)\]")
# These only name arrays, and move nothing.
_VIEWS = ("parameter", "constant", "bitcast", "tuple", "get-tuple-element", "opt-barrier")


def compile_sampler(params: SamplingParams, deterministic: bool = False) -> tuple[str, int]:
    """Returns the HLO that a full batch of such requests runs, and the bytes of its logits."""
    config = EngineConfig(model="llama-3.1-8b", deterministic=deterministic)
    spec = Checkpoint(config).spec
    shapes = StepShapes.from_config(config, spec.max_length, on_cpu=False)
    stages = cheapest_chain(chains_for(shapes.on_cpu, deterministic), stages_for(params))
    num_rows = shapes.max_sequences
    vocab_size = spec.vocab_size
    num_row_fields = len(list_rows(Batch(), drafts=None, num_drafts=0))
    with described() as devices:
        mesh = Mesh(devices, (MODEL_AXIS,))

        def like(dtype: str, *shape: int) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct(shape, dtype, sharding=sharding(mesh))

        history = None
        banned = None
        if Stages.ADJUST in stages:
            history = TokenHistory(
                *(like(kind, num_rows, vocab_size) for kind in ("int32", "float32"))
            )
            banned = like("uint8", num_rows, vocab_size // 8)
        step = model_step.describe_state(spec, mesh, shapes, {None: 1})
        program = Compiler(mesh, deterministic=deterministic).program(
            named("sample", sampling_step.sample, spec, stages), donate=(0,)
        )
        lowered = program.lower(
            sampling_step.SamplerState(like("int32", num_rows), history),
            like(spec.dtype, vocab_size, spec.hidden_size),
            step.hidden,
            step.slot_table,
            like("bool", vocab_size),
            like("int32", num_row_fields, num_rows),
            banned,
        )
        return lowered.compile().as_text(), 4 * num_rows * vocab_size


def sampler_passes(params: SamplingParams) -> float:
    """Returns the bytes that the sampler reads and writes, in units of the logits.

    The head's matmul counts only for the logits that it writes.
    """
    hlo, logit_bytes = compile_sampler(params)
    if re.search(r" (while|conditional|sort)\(", hlo):
        raise ValueError("the sampler loops, branches or sorts, so its passes cannot be counted")
    sizes: dict[str, int] = {}
    moved = logit_bytes
    for line in hlo.partition("\nENTRY")[2].splitlines():
        if not (match := _INSTRUCTION.match(line)):
            continue
        written = _bytes_of(match["type"])
        sizes[match["name"]] = written
        if match["kind"] in _VIEWS or re.search(r'op_name="[^"]*/lm_head/', line):
            continue
        read = [sizes[name] for name in set(re.findall(r"%([\w.-]+)", match["operands"]))]
        if _only_picks_entries(hlo, line):
            read = [min(size, written) for size in read]
        moved += written + sum(read)
    return moved / logit_bytes


def _only_picks_entries(hlo: str, line: str) -> bool:
    """A gather that reduces nothing reads no more of an array than it writes."""
    if not (called := re.search(r"calls=%([\w.-]+)", line)):
        return False
    body = hlo.partition(f"\n%{called[1]} (")[2].partition("\n}")[0]
    return " gather(" in body and " reduce" not in body


def _bytes_of(hlo_type: str) -> int:
    return sum(
        int(bits or 8) // 8 * math.prod(int(size) for size in shape.split(",") if size)
        for _, bits, shape in _ARRAY.findall(hlo_type)
    )
