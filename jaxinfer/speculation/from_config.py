"""From `speculative_config` to a proposer for each runner. What cannot work is refused at once."""

from collections.abc import Iterable
from typing import Any

from jax.sharding import Mesh

from jaxinfer.checkpoint.checkpoint import Checkpoint
from jaxinfer.checkpoint.hub import ModelFiles
from jaxinfer.config import EngineConfig
from jaxinfer.config.speculation import DEFAULT_DRAFT_TOKENS, Speculation
from jaxinfer.model.sharding import tensor_parallel, tensor_parallel_size
from jaxinfer.model.spec import ModelSpec
from jaxinfer.runner.devices import hosts_of, on_cpu
from jaxinfer.runner.pool_size import PoolSizer
from jaxinfer.runner.proposer import Proposer
from jaxinfer.runner.runner import Runner
from jaxinfer.runner.shapes import StepShapes
from jaxinfer.speculation.draft_model import ModelProposer, within_sight
from jaxinfer.speculation.mlp_checkpoint import load_speculator, speculator_spec
from jaxinfer.speculation.mlp_proposer import MlpProposer
from jaxinfer.speculation.ngram import NgramProposer
from jaxinfer.text.tokenizer import Tokenizer
from jaxinfer.text.tokenizer_files import has_tokenizer
from pallas_kernels import Backend

# The batch from which checking drafts is expected to cost more than it saves. A GPU's is a guess.
LARGE_BATCH_ON_CPU, LARGE_BATCH_ON_GPU = 5, 33


class Drafter:
    def __init__(
        self, config: EngineConfig, target: ModelSpec, tokenizer: Tokenizer | None, on_cpu: bool
    ) -> None:
        given = config.speculative_config
        assert given
        self._config, self._target = config, target
        self.checkpoint: Checkpoint | None = None  # of a draft model
        decided: dict[str, Any] = {
            "num_speculative_tokens": DEFAULT_DRAFT_TOKENS,
            "disable_by_batch_size": LARGE_BATCH_ON_CPU if on_cpu else LARGE_BATCH_ON_GPU,
        }
        if given.model:
            try:
                decided |= self._open_model(given, given.model, tokenizer)
            except ValueError as error:
                raise ValueError(f"speculative_config: {error}") from None
            decided["revision"] = self._files.revision
        # A branch gives way to its commit, so that a run's manifest pins the draft.
        chosen = given.model_dump(exclude_none=True, exclude={"revision"})
        self.settings = Speculation(**decided | chosen)

    def extend(self, shapes: StepShapes, meshes: list[Mesh]) -> StepShapes:
        tokens, large = self.settings.num_speculative_tokens, self.settings.disable_by_batch_size
        assert tokens and large
        target_devices = tensor_parallel_size(meshes[0].shape)
        devices = self.settings.draft_tensor_parallel_size or target_devices
        if devices < target_devices and any(len(hosts_of(mesh)) > 1 for mesh in meshes):
            # Each host would draft for itself, and they might disagree.
            raise ValueError(
                "speculative_config: a model that spans hosts needs "
                f"draft_tensor_parallel_size={target_devices}"
            )
        page_bytes = 0
        if self.checkpoint:
            spec = self.checkpoint.spec
            sizer = PoolSizer(spec, shapes, tensor_parallel(devices))
            page_bytes = sizer.bytes_of(dict.fromkeys(spec.windows, 1))
        return shapes.with_drafts(tokens, large - 1, page_bytes)

    def make(
        self, target: Runner, real_ids: Iterable[int], backend: Backend, matmul_backend: Backend
    ) -> Proposer:
        settings, config, mesh = self.settings, self._config, target.mesh
        if settings.method == "ngram":
            return NgramProposer(settings.lookup_sizes)
        if settings.draft_tensor_parallel_size != tensor_parallel_size(mesh.shape):
            mesh = Mesh(mesh.devices[:1], mesh.axis_names)
        compiler = target.compiler.for_helper(mesh)
        if not self.checkpoint:
            dummy = config.load_format == "dummy"
            weights = load_speculator(self._files, self._speculator, self._target, mesh, dummy)
            return MlpProposer(self._speculator, weights, target.shapes, target.compiler, compiler)

        spec, draft_weights = self.checkpoint.load(mesh, matmul_backend, on_cpu(mesh))
        shapes = target.shapes.plain()
        spec = within_sight(spec, self._target)
        runner = Runner(
            config, spec, draft_weights, mesh, shapes, backend, real_ids, None, compiler
        )
        return ModelProposer(runner, self._target)

    def _open_model(
        self, given: Speculation, model: str, tokenizer: Tokenizer | None
    ) -> dict[str, Any]:
        """Returns the settings that it decides."""
        devices, target = self._config.tensor_parallel_size, self._target
        if given.draft_tensor_parallel_size not in (None, 1, devices):
            raise ValueError(
                f"draft_tensor_parallel_size is {given.draft_tensor_parallel_size}; it can be 1 or "
                f"tensor_parallel_size ({devices})"
            )
        self._files = files = ModelFiles(model, given.revision)
        config = files.read_json("config.json") or {}
        method = "mlp_speculator" if config.get("model_type") == "mlp_speculator" else "draft_model"
        if given.method not in (None, method):
            raise ValueError(f"method is {given.method!r}, but {model} is for {method!r}")
        decided: dict[str, Any] = {"method": method, "draft_tensor_parallel_size": devices}
        if method == "draft_model":
            settings: dict[str, Any] = {"model": model, "revision": given.revision}
            settings |= {"dtype": target.dtype, "load_format": self._config.load_format}
            self.checkpoint = Checkpoint(EngineConfig(**settings))
            _require_same_vocabulary(files, self.checkpoint.spec.vocab_size, target, tokenizer)
            return decided

        self._speculator = spec = speculator_spec(config)
        _require_same_vocabulary(files, spec.vocab_size, target, None)
        if spec.hidden_size != target.hidden_size:
            raise ValueError(
                f"{model} was trained for a model of width {spec.hidden_size}, not "
                f"{target.hidden_size}"
            )
        if (given.num_speculative_tokens or 0) > spec.stages:
            raise ValueError(
                f"num_speculative_tokens is {given.num_speculative_tokens}, but {model} predicts "
                f"{spec.stages}"
            )
        return decided | {"num_speculative_tokens": min(spec.stages, DEFAULT_DRAFT_TOKENS)}


def _require_same_vocabulary(
    files: ModelFiles, size: int, target: ModelSpec, tokenizer: Tokenizer | None
) -> None:
    if size != target.vocab_size:
        raise ValueError(
            f"{files.name} has a vocabulary of {size} tokens and the target one of "
            f"{target.vocab_size}; a draft needs the same vocabulary"
        )
    if not tokenizer or not has_tokenizer(files.folder):
        return
    own = Tokenizer(files.folder, target.max_length, None).vocabulary
    # Fine-tunes rename reserved tokens, which costs a draft little.
    ordinary = set(tokenizer.vocabulary.ids) - tokenizer.vocabulary.added.keys() - own.added.keys()
    ours, theirs = (v.pieces for v in (tokenizer.vocabulary, own))
    if different := [token for token in sorted(ordinary) if ours[token] != theirs.get(token)]:
        raise ValueError(
            f"{files.name} has another vocabulary: its token {different[0]} is "
            f"{theirs.get(different[0])!r}, and the target's is {ours[different[0]]!r}"
        )
