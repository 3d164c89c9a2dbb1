"""The pure interface, which runs inside the caller's `jax.jit`, `jax.lax.scan` and `jax.vmap`."""
