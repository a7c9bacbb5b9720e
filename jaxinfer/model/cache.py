"""What a layer keeps of earlier tokens. Only this file and the kernels know a page's shape."""

import math
from dataclasses import dataclass
from typing import Any, Final, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jaxtyping import Array, Int

from jaxinfer.model.sharding import HeadCounts, MeshShape, head_layout, num_shards, on_cpu, sharding
from jaxinfer.utils.rounding import cdiv, round_up
from pallas_kernels import pages_shape

PAGE_AXES = ("pages", "kv_heads")
STATE_AXES = ("states", "state_heads")
# Layers in one pool share their page numbers. Paged layers have a pool for each window, and the
# recurrent layers have one together.
Pool = int | Literal["states"] | None
STATE_POOL: Final = "states"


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

    @property
    def pool(self) -> Pool:
        return self.window

    @property
    def num_heads(self) -> int:
        """The query heads that read this cache."""
        return self.heads.num_heads

    @property
    def bytes_per_token(self) -> int:
        """What attention reads, without the padding and copies that several devices may need."""
        return (
            math.prod(self._shape(1, self.heads.num_kv_heads, 1)) * jnp.dtype(self.dtype).itemsize
        )

    def elements_per_page(self, page_size: int, mesh_shape: MeshShape) -> int:
        """On one device."""
        if self.owner is not None:
            return 0
        kv_heads_per_device = head_layout(self.heads, mesh_shape).kv.shape[1]
        return math.prod(self._shape(1, kv_heads_per_device, page_size))

    def bytes_per_page(self, page_size: int, mesh_shape: MeshShape) -> int:
        """On one device."""
        return self.elements_per_page(page_size, mesh_shape) * jnp.dtype(self.dtype).itemsize

    def describe(self, num_pages: int, page_size: int, mesh: Mesh) -> jax.ShapeDtypeStruct | None:
        """The array to allocate. A step can be compiled for it without the memory."""
        if self.owner is not None:
            return None
        dtype = self.dtype
        if dtype != "float32" and on_cpu(mesh) and jax.__version_info__ < (0, 11):
            # This XLA would convert the whole pool to float32 and back in every step.
            dtype = "uint16"
        num_kv_heads = head_layout(self.heads, mesh.shape).kv.size
        shape = self._shape(num_pages, num_kv_heads, page_size)
        return jax.ShapeDtypeStruct(shape, dtype, sharding=sharding(mesh, *PAGE_AXES))

    def copy_pages(
        self, pages: Array, sources: Int[Array, " count"], destinations: Int[Array, " count"]
    ) -> Array:
        """Copies whole pages, for a fork. A destination past the last page is padding."""
        # Fused into the scatter, the read would make XLA copy the whole pool.
        copied = jax.lax.optimization_barrier(pages.at[sources].get(mode="clip"))
        return pages.at[destinations].set(copied, mode="drop", unique_indices=True)

    def _shape(self, num_pages: int, num_kv_heads: int, page_size: int) -> tuple[int, ...]:
        has_values = self.value_size is None
        return pages_shape(num_pages, num_kv_heads, page_size, self.head_size, has_values)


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
