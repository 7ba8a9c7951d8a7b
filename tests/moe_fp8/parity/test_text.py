import numpy as np
import pytest
import torch

from moe_fp8.parity.text import SplitText
from moe_fp8.training.corpus import Corpus
from moe_fp8.training.job import Job, JobError


def split(tmp_path, size, seed=0, replicas=2, first=0):
    (tmp_path / f"{size}-{first}").write_bytes(bytes(range(first, first + size)))
    job = Job(seq_length=4, steps=11, micro_batches=1, micro_batch_size=2 // replicas, seed=seed)
    return SplitText(Corpus([tmp_path / f"{size}-{first}"], 5), job, replicas)


def parts(text, replicas=2):
    trained = [text.training(number, replica) for number in range(1, 12) for replica in range(replicas)]
    held_out = [text.held_out(index, replica) for index in range(2) for replica in range(replicas)]
    return torch.cat(trained).flatten().tolist(), torch.cat(held_out).flatten().tolist()


@pytest.mark.parametrize("size", [130, 253])
def test_no_byte_is_seen_twice_and_seeds_share_the_held_out_text(tmp_path, size):
    (trained, held_out), (other, same) = (parts(split(tmp_path, size, seed)) for seed in (0, 1))
    assert len(set(trained + held_out)) == len(set(other + same)) == 130
    assert (held_out == same, trained == other) == (True, False)
    assert parts(split(tmp_path, size, replicas=1), 1) == (trained, held_out)


def test_too_little_text_is_an_error(tmp_path):
    with pytest.raises(JobError, match=r"holds 129 bytes.* take 130"):
        split(tmp_path, 129)


def test_the_digest_follows_the_text_and_not_the_seed(tmp_path):
    assert split(tmp_path, 200).digest() == split(tmp_path, 200, 1).digest() != split(tmp_path, 200, first=1).digest()


def test_jobs_keep_the_order_that_their_checkpoints_were_saved_with(tmp_path):
    (tmp_path / "text").write_bytes(bytes(range(200)))
    starts = np.random.default_rng((7, 3)).integers(196, size=12)[6:]
    found = Corpus([tmp_path / "text"], 5).sample((2, 3, 5), (7, 3), 1)
    assert found.tolist() == (starts.reshape(2, 3, 1) + np.arange(5)).tolist()
