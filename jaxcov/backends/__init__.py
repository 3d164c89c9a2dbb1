"""The two loops, streaming, sharding, and every choice that depends on the kind of device."""
