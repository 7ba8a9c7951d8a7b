"""The parts of `moe-fp8 train` that need no host framework: the job, its text and its report."""
