"""The device side: the mesh, the KV pool, and the compiled steps that carry out plans."""
