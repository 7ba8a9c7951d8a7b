"""Tests that all ranks of a CPU job run together. `test_ranks` starts them, on one rank, then two, four and one."""
