"""What a layer keeps of earlier tokens. Only this file and the kernels know a page's shape."""

import math
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jaxtyping import Array, Int

from jaxinfer.model.sharding import HeadCounts, MeshShape, head_layout, on_cpu, sharding
from pallas_kernels import pages_shape

PAGE_AXES = ("pages", "kv_heads")


@dataclass(frozen=True)
class PagedCacheSpec:
    """Keys and values in fixed-size pages, which sequences reach through their page tables."""

    heads: HeadCounts
    head_size: int
    dtype: str
    window: int | None = None  # The layer attends only to so many of the latest tokens.

    @property
    def num_heads(self) -> int:
        """The query heads that read this cache."""
        return self.heads.num_heads

    @property
    def bytes_per_token(self) -> int:
        """Without the padding and the copies of heads that several devices may need."""
        return 2 * self.heads.num_kv_heads * self.head_size * jnp.dtype(self.dtype).itemsize

    def elements_per_page(self, page_size: int, mesh_shape: MeshShape) -> int:
        """On one device."""
        kv_heads_per_device = head_layout(self.heads, mesh_shape).kv.shape[1]
        return math.prod(pages_shape(1, kv_heads_per_device, page_size, self.head_size))

    def bytes_per_page(self, page_size: int, mesh_shape: MeshShape) -> int:
        """On one device."""
        return self.elements_per_page(page_size, mesh_shape) * jnp.dtype(self.dtype).itemsize

    def describe(self, num_pages: int, page_size: int, mesh: Mesh) -> jax.ShapeDtypeStruct:
        """The array to allocate. A step can be compiled for it without the memory."""
        dtype = self.dtype
        if dtype != "float32" and on_cpu(mesh) and jax.__version_info__ < (0, 11):
            # This XLA would convert the whole pool to float32 and back in every step.
            dtype = "uint16"
        num_kv_heads = head_layout(self.heads, mesh.shape).kv.size
        shape = pages_shape(num_pages, num_kv_heads, page_size, self.head_size)
        return jax.ShapeDtypeStruct(shape, dtype, sharding=sharding(mesh, *PAGE_AXES))

    def copy_pages(
        self, pages: Array, sources: Int[Array, " count"], destinations: Int[Array, " count"]
    ) -> Array:
        """Copies whole pages, for a fork. A destination past the last page is padding."""
        # Fused into the scatter, the read would make XLA copy the whole pool.
        copied = jax.lax.optimization_barrier(pages.at[sources].get(mode="clip"))
        return pages.at[destinations].set(copied, mode="drop", unique_indices=True)
