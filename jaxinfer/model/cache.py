"""What a layer keeps of earlier tokens. Only this file and the kernels know a page's shape."""

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Final, Literal, NamedTuple

import jax
import jax.numpy as jnp
from flax import struct
from jax.sharding import Mesh
from jaxtyping import Array, Int

from jaxinfer.model.sharding import HeadCounts, MeshShape, head_layout, num_shards, on_cpu, sharding
from jaxinfer.scheduler.pages import CompressedPool, PoolName
from jaxinfer.utils.rounding import cdiv, round_up
from pallas_kernels import FP8_PAIRS, pages_shape

PAGE_AXES = ("pages", "kv_heads")
STATE_AXES = ("states", "state_heads")
Pool = PoolName | Literal["states"]  # The recurrent layers have one together.
STATE_POOL: Final = "states"


class Fp8Scales(NamedTuple):
    """Keys and values are divided by these before they are rounded."""

    keys: float = 1.0
    values: float = 1.0


@dataclass(frozen=True)
class CacheOptions:
    """What the engine's settings, and not the model, decide about a layer's pages."""

    fp8: Fp8Scales | None = None
    compressed_pool: CompressedPool | None = None
    num_recent_queries: int = 0  # Each slot keeps so many, for its cuts to score the keys by.
    decode_budget: int | None = None  # Sparse decode reads so many tokens.


@struct.dataclass
class PagedCache:
    """One layer's arrays. The second axis of each has heads, and is split among the devices."""

    pages: Any
    recent_queries: Any  # [slots * num_recent_queries, heads, head_size], a ring for each slot
    key_bounds: Any  # [pages, kv_heads, 2, head_size], a full page's least and greatest keys
    heads: HeadCounts = struct.field(pytree_node=False)
    fp8: Fp8Scales | None = struct.field(pytree_node=False)
    decode_budget: int | None = struct.field(pytree_node=False)


@dataclass(frozen=True)
class PagedCacheSpec:
    """Keys and values in fixed-size pages, which sequences reach through their page tables."""

    heads: HeadCounts
    head_size: int
    dtype: str
    window: int | None = None  # The layer attends only to so many of the latest tokens.
    # A latent cache stores only keys, and so many of their first columns serve as the values.
    value_size: int | None = None
    has_sinks: bool = False
    owner: int | None = None  # If it is set, the layer stores nothing and reads that layer's pages.
    options: CacheOptions = CacheOptions()

    @property
    def pool(self) -> PoolName:
        return self.options.compressed_pool or self.window

    @property
    def num_heads(self) -> int:
        """The query heads that read this cache."""
        return self.heads.num_heads

    @property
    def bytes_per_token(self) -> int:
        """What attention reads, without the padding and copies that several devices may need."""
        return math.prod(self._shape(1, self.heads.num_kv_heads, 1)) * self._stored_dtype.itemsize

    @property
    def bytes_per_bounds(self) -> int:
        """What sparse decode keeps for each page of one KV head."""
        return 2 * self._bytes_per_head if self.options.decode_budget else 0

    def elements_per_page(self, page_size: int, mesh_shape: MeshShape) -> int:
        """On one device."""
        if self.owner is not None:
            return 0
        kv_heads_per_device = head_layout(self.heads, mesh_shape).kv.shape[1]
        return math.prod(self._shape(1, kv_heads_per_device, page_size))

    def bytes_per_page(self, page_size: int, mesh_shape: MeshShape) -> int:
        """On one device."""
        page_bytes = self.elements_per_page(page_size, mesh_shape) * self._stored_dtype.itemsize
        kv_heads_per_device = head_layout(self.heads, mesh_shape).kv.shape[1]
        return page_bytes + kv_heads_per_device * self.bytes_per_bounds

    def bytes_per_slot(self, mesh_shape: MeshShape) -> int:
        """On one device."""
        heads_per_device = head_layout(self.heads, mesh_shape).queries.shape[1]
        return self.options.num_recent_queries * heads_per_device * self._bytes_per_head

    def describe(
        self, num_pages: int, page_size: int, num_slots: int, mesh: Mesh
    ) -> PagedCache | None:
        """The arrays to allocate. A step can be compiled for them without the memory."""
        if self.owner is not None:
            return None
        options = self.options
        dtype = self._stored_dtype.name
        if dtype in ("bfloat16", "float16") and on_cpu(mesh) and jax.__version_info__ < (0, 11):
            # This XLA would convert the whole pool to float32 and back in every step.
            dtype = "uint16"
        layout = head_layout(self.heads, mesh.shape)
        array = partial(jax.ShapeDtypeStruct, sharding=sharding(mesh, *PAGE_AXES))
        queries_shape = num_slots * options.num_recent_queries, layout.queries.size, self.head_size
        bounds_shape = num_pages, layout.kv.size, 2, self.head_size
        return PagedCache(
            pages=array(self._shape(num_pages, layout.kv.size, page_size), dtype),
            recent_queries=array(queries_shape, self.dtype) if options.num_recent_queries else None,
            key_bounds=array(bounds_shape, self.dtype) if options.decode_budget else None,
            heads=self.heads,
            fp8=options.fp8,
            decode_budget=options.decode_budget,
        )

    def copy_pages(
        self, cache: PagedCache, sources: Int[Array, " count"], destinations: Int[Array, " count"]
    ) -> PagedCache:
        """Copies pages that are not full, for a fork. A destination past the last is padding."""
        # Fused into the scatter, the read would make XLA copy the whole pool.
        copied = jax.lax.optimization_barrier(cache.pages.at[sources].get(mode="clip"))
        pages = cache.pages.at[destinations].set(copied, mode="drop", unique_indices=True)
        return replace(cache, pages=pages)

    @property
    def _stored_dtype(self) -> jnp.dtype:
        return jnp.dtype(FP8_PAIRS if self.options.fp8 else self.dtype)

    @property
    def _bytes_per_head(self) -> int:
        return self.head_size * jnp.dtype(self.dtype).itemsize

    def _shape(self, num_pages: int, num_kv_heads: int, page_size: int) -> tuple[int, ...]:
        has_value_plane = self.value_size is None and not self.options.fp8
        return pages_shape(num_pages, num_kv_heads, page_size, self.head_size, has_value_plane)


class RecurrentStates(NamedTuple):
    """One layer's pool of states, in float32."""

    conv_inputs: Any  # [states, key heads, taps - 1, channels], of the latest tokens
    matrices: Any  # [states, value heads, key size, value size]


@dataclass(frozen=True)
class RecurrentCacheSpec:
    """A state of one size for each sequence, however long it is."""

    num_key_heads: int
    num_value_heads: int
    key_size: int
    value_size: int
    conv_taps: int

    def __post_init__(self) -> None:
        if min(vars(self).values()) < 1 or self.conv_taps < 2:
            raise ValueError(f"config.json: a linear attention layer cannot have {vars(self)}")
        if self.num_value_heads % self.num_key_heads:
            raise ValueError(
                f"config.json: {self.num_key_heads} key heads do not divide a linear attention "
                f"layer's {self.num_value_heads} value heads"
            )

    @property
    def pool(self) -> Pool:
        return STATE_POOL

    @property
    def group_size(self) -> int:
        """The value heads that share a key head."""
        return self.num_value_heads // self.num_key_heads

    @property
    def conv_channels(self) -> int:
        """A key head's query, its key and its values."""
        return 2 * self.key_size + self.group_size * self.value_size

    def elements_per_state(self, mesh_shape: MeshShape) -> int:
        """On one device."""
        key_heads = cdiv(self.num_key_heads, num_shards("state_heads", mesh_shape))
        return sum(map(math.prod, self._shapes(1, key_heads)))

    def bytes_per_state(self, mesh_shape: MeshShape) -> int:
        """On one device."""
        return 4 * self.elements_per_state(mesh_shape)

    def describe(self, num_states: int, mesh: Mesh) -> RecurrentStates:
        key_heads = round_up(self.num_key_heads, num_shards("state_heads", mesh.shape))
        where = sharding(mesh, *STATE_AXES)
        shapes = self._shapes(num_states, key_heads)
        return RecurrentStates(
            *(jax.ShapeDtypeStruct(s, "float32", sharding=where) for s in shapes)
        )

    def _shapes(self, num_states: int, key_heads: int) -> RecurrentStates:
        return RecurrentStates(
            (num_states, key_heads, self.conv_taps - 1, self.conv_channels),
            (num_states, key_heads * self.group_size, self.key_size, self.value_size),
        )


CacheSpec = PagedCacheSpec | RecurrentCacheSpec
