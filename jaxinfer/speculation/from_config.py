"""Checks `speculative_config`, and builds the proposer that it asks for."""

import dataclasses
from collections.abc import Iterable
from typing import Any

from jax.sharding import Mesh

from jaxinfer.checkpoint.checkpoint import Checkpoint
from jaxinfer.checkpoint.hub import ModelFiles
from jaxinfer.config import EngineConfig
from jaxinfer.config.speculation import DEFAULT_DRAFT_TOKENS, Speculation
from jaxinfer.model.sharding import on_cpu, tensor_parallel, tensor_parallel_size
from jaxinfer.model.spec import ModelSpec
from jaxinfer.runner.devices import hosts_of
from jaxinfer.runner.pool_size import PoolSizer
from jaxinfer.runner.proposer import Proposer
from jaxinfer.runner.runner import Runner
from jaxinfer.runner.shapes import StepShapes
from jaxinfer.speculation.draft_model import DraftModelProposer, limit_windows
from jaxinfer.speculation.mlp_checkpoint import load_speculator, speculator_spec
from jaxinfer.speculation.mlp_proposer import MlpProposer
from jaxinfer.speculation.mtp_head import head_spec, load_head
from jaxinfer.speculation.mtp_proposer import MtpProposer
from jaxinfer.speculation.ngram import NgramProposer
from jaxinfer.text.tokenizer import Tokenizer
from jaxinfer.text.tokenizer_files import has_tokenizer
from pallas_kernels import Backend

# From this batch size on, checking drafts is expected to cost more than it saves. The GPU's figure
# is not measured.
LARGE_BATCH_ON_CPU = 5
LARGE_BATCH_ON_GPU = 33
MTP_DRAFT_TOKENS = 2  # A head is trained to look only a few tokens ahead.


class ProposerFactory:
    """Resolves `speculative_config`, and then builds a proposer for each runner.

    The constructor reads no weights, so bad settings are refused before the target loads.
    """

    def __init__(
        self, config: EngineConfig, target: Checkpoint, tokenizer: Tokenizer | None, on_cpu: bool
    ) -> None:
        requested = config.speculative_config
        assert requested
        self._config = config
        self._target_checkpoint = target
        self._target = target.spec
        self._paged_spec: ModelSpec | None = None  # That of a draft model or an MTP head.
        self.checkpoint: Checkpoint | None = None  # Only a draft model has one.
        defaults: dict[str, Any] = {
            "num_speculative_tokens": DEFAULT_DRAFT_TOKENS,
            "disable_by_batch_size": LARGE_BATCH_ON_CPU if on_cpu else LARGE_BATCH_ON_GPU,
        }
        try:
            if requested.model:
                defaults |= self._open_model(requested, requested.model, tokenizer)
                defaults["revision"] = self._files.revision
            elif requested.method == "mtp":
                self._paged_spec = head_spec(target)
                defaults["num_speculative_tokens"] = MTP_DRAFT_TOKENS
        except ValueError as error:
            raise ValueError(f"speculative_config: {error}") from None
        # The commit replaces a requested branch, so that a run's manifest pins the draft model.
        explicit = requested.model_dump(exclude_none=True, exclude={"revision"})
        self.settings = Speculation(**defaults | explicit)

    def extend_shapes(self, shapes: StepShapes, meshes: list[Mesh]) -> StepShapes:
        """Returns the target's step shapes with room for drafts, and for a draft model's pages."""
        num_drafts = self.settings.num_speculative_tokens
        disable_by_batch_size = self.settings.disable_by_batch_size
        assert num_drafts and disable_by_batch_size
        target_tp_size = tensor_parallel_size(meshes[0].shape)
        draft_tp_size = self.settings.draft_tensor_parallel_size or target_tp_size
        if draft_tp_size < target_tp_size and any(len(hosts_of(mesh)) > 1 for mesh in meshes):
            # Each host would draft for itself, and they might disagree.
            raise ValueError(
                "speculative_config: a model that spans hosts needs "
                f"draft_tensor_parallel_size={target_tp_size}"
            )
        page_bytes = 0
        if spec := self._paged_spec:
            sizer = PoolSizer(spec, shapes, tensor_parallel(draft_tp_size))
            page_bytes = sizer.bytes_of(dict.fromkeys(spec.pools, 1))
        return shapes.with_drafts(num_drafts, disable_by_batch_size - 1, page_bytes)

    def make(
        self, target: Runner, real_ids: Iterable[int], backend: Backend, matmul_backend: Backend
    ) -> Proposer:
        """Builds the proposer for one of the target's runners, and loads its weights."""
        if self.settings.method == "ngram":
            return NgramProposer(self.settings.lookup_sizes)
        if self.settings.method == "mtp":
            return self._make_mtp(target, real_ids)
        mesh = target.mesh
        if self.settings.draft_tensor_parallel_size != tensor_parallel_size(mesh.shape):
            mesh = Mesh(mesh.devices[:1], mesh.axis_names)
        compiler = target.compiler.for_helper(mesh)
        if not self.checkpoint:
            dummy = self._config.load_format == "dummy"
            weights = load_speculator(self._files, self._speculator, self._target, mesh, dummy)
            return MlpProposer(self._speculator, weights, target.shapes, target.compiler, compiler)

        spec, draft_weights = self.checkpoint.load(mesh, on_cpu(mesh))
        shapes = target.shapes.plain()
        spec = dataclasses.replace(limit_windows(spec, self._target), matmul_backend=matmul_backend)
        runner = Runner(
            self._config, spec, draft_weights, mesh, shapes, backend, real_ids, None, compiler
        )
        return DraftModelProposer(runner, self._target)

    def _make_mtp(self, target: Runner, real_ids: Iterable[int]) -> Proposer:
        assert self._paged_spec
        mesh = target.mesh
        spec = dataclasses.replace(
            self._paged_spec,
            tied_head=target.spec.tied_head,
            matmul_backend=target.spec.matmul_backend,
            expert_parallel=target.spec.expert_parallel,
        )
        weights = load_head(self._target_checkpoint, spec, mesh, on_cpu(mesh))
        shapes = dataclasses.replace(target.shapes, has_states=False, segment=None)
        compiler = target.compiler.for_helper(mesh)
        runner = Runner(
            self._config, spec, weights, mesh, shapes, target.backend, real_ids, None, compiler
        )
        return MtpProposer(runner, target)

    def _open_model(
        self, requested: Speculation, model: str, tokenizer: Tokenizer | None
    ) -> dict[str, Any]:
        """Opens a draft model or an MLP speculator, and returns the defaults that it implies."""
        tp_size = self._config.tensor_parallel_size
        if requested.draft_tensor_parallel_size not in (None, 1, tp_size):
            raise ValueError(
                f"draft_tensor_parallel_size is {requested.draft_tensor_parallel_size}; it can be "
                f"1 or tensor_parallel_size ({tp_size})"
            )
        self._files = ModelFiles(model, requested.revision, self._config.download_dir)
        hf_config = self._files.read_json("config.json") or {}
        is_mlp = hf_config.get("model_type") == "mlp_speculator"
        method = "mlp_speculator" if is_mlp else "draft_model"
        if requested.method not in (None, method):
            raise ValueError(f"method is {requested.method!r}, but {model} is for {method!r}")

        defaults: dict[str, Any] = {"method": method, "draft_tensor_parallel_size": tp_size}
        if is_mlp:
            self._speculator = speculator_spec(hf_config)
            self._check_speculator(requested)
            defaults["num_speculative_tokens"] = min(self._speculator.stages, DEFAULT_DRAFT_TOKENS)
        else:
            self.checkpoint = self._open_draft_model(requested, tokenizer)
            self._paged_spec = self.checkpoint.spec
        return defaults

    def _open_draft_model(self, requested: Speculation, tokenizer: Tokenizer | None) -> Checkpoint:
        settings: dict[str, Any] = {
            "model": requested.model,
            "revision": requested.revision,
            "dtype": self._target.dtype,
            "load_format": self._config.load_format,
        }
        checkpoint = Checkpoint(EngineConfig(**settings))
        if checkpoint.spec.recurrent_caches:
            raise ValueError(
                f"{requested.model} has recurrent layers, which a draft model cannot have; use "
                "method 'mtp' or 'ngram'"
            )
        _require_same_vocab_size(self._files, checkpoint.spec.vocab_size, self._target)
        if tokenizer and has_tokenizer(self._files.folder):
            _require_same_tokens(self._files, self._target, tokenizer)
        return checkpoint

    def _check_speculator(self, requested: Speculation) -> None:
        spec = self._speculator
        _require_same_vocab_size(self._files, spec.vocab_size, self._target)
        if spec.hidden_size != self._target.hidden_size:
            raise ValueError(
                f"{requested.model} was trained for a model of hidden size {spec.hidden_size}, not "
                f"{self._target.hidden_size}"
            )
        if (requested.num_speculative_tokens or 0) > spec.stages:
            raise ValueError(
                f"num_speculative_tokens is {requested.num_speculative_tokens}, but "
                f"{requested.model} predicts {spec.stages}"
            )


def _require_same_vocab_size(files: ModelFiles, vocab_size: int, target: ModelSpec) -> None:
    if vocab_size != target.vocab_size:
        raise ValueError(
            f"{files.name} has a vocabulary of {vocab_size} tokens and the target one of "
            f"{target.vocab_size}; a draft needs the same vocabulary"
        )


def _require_same_tokens(files: ModelFiles, target: ModelSpec, tokenizer: Tokenizer) -> None:
    target_vocab = tokenizer.vocabulary
    draft_vocab = Tokenizer(files.folder, target.max_length, None).vocabulary
    # Added tokens may differ, since fine-tunes rename reserved ones and that costs a draft little.
    token_ids = set(target_vocab.ids) - target_vocab.added.keys() - draft_vocab.added.keys()
    target_pieces = target_vocab.pieces
    draft_pieces = draft_vocab.pieces
    for token_id in sorted(token_ids):
        if target_pieces[token_id] != draft_pieces.get(token_id):
            raise ValueError(
                f"{files.name} has another vocabulary: its token {token_id} is "
                f"{draft_pieces.get(token_id)!r}, and the target's is {target_pieces[token_id]!r}"
            )
