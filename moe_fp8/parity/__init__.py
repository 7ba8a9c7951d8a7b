"""The parts of `moe-fp8 parity` that need no host framework: what is run, on which text, and how it is judged."""
