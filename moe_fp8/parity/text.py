"""Cut a corpus into sequences that share no byte: some are held out, and the others are trained on once at most."""

import hashlib
import math

import numpy as np
from torch import Tensor

from ..training.corpus import Corpus
from ..training.job import Job, JobError


class SplitText:
    """A tenth as much is held out as is trained on. Every seed has the same held-out part, and its own order."""

    def __init__(self, corpus: Corpus, job: Job, replicas: int) -> None:
        self.corpus, self.length, self.held_out_steps = corpus, job.seq_length + 1, math.ceil(job.steps / 10)
        step = (replicas, job.micro_batches, job.micro_batch_size)
        available, held, trained = (
            corpus.size // self.length,
            *(steps * math.prod(step) for steps in (self.held_out_steps, job.steps)),
        )
        if held + trained > available:
            raise JobError(
                f"data holds {corpus.size:,} bytes, but {job.steps} steps that see no text twice, and the held-out "
                f"text, take {(held + trained) * self.length:,}."
            )
        held_out = np.random.default_rng(0).choice(available, held, replace=False)
        others = np.random.default_rng((1, job.seed)).choice(available - held, trained, replace=False)
        # The n-th of the other sequences lies one further for each held-out one before it.
        others += np.searchsorted(np.sort(held_out) - np.arange(held), others, side="right")
        self.held_out_starts, self.training_starts = (
            self.length * own.reshape(-1, *step) for own in (held_out, others)
        )

    def training(self, number: int, replica: int) -> Tensor:
        """Steps count from 1."""
        return self.corpus.stretches(self.training_starts[number - 1, replica], self.length)

    def held_out(self, index: int, replica: int) -> Tensor:
        return self.corpus.stretches(self.held_out_starts[index, replica], self.length)

    def digest(self) -> str:
        """Tells texts apart without reading all of one: by its size, and by up to 4,096 held-out sequences."""
        sample = self.corpus.stretches(self.held_out_starts.ravel()[:4096], self.length)
        return f"{self.corpus.size} bytes, {hashlib.sha256(sample.byte().numpy().tobytes()).hexdigest()[:16]}"
