"""How a fuzzer changes inputs, and which changes keep their meaning."""
