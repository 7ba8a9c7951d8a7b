from pathlib import Path

import pytest
import torch

from moe_fp8.training.corpus import Corpus
from moe_fp8.training.job import JobError


def test_files_and_folders_read_as_one_text(tmp_path):
    (tmp_path / "folder" / ".git").mkdir(parents=True)
    files = {"first": "abc", "folder/1": "d", "folder/2": "", "folder/3": "efgh", "folder/.git/index": "junk"}
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    corpus = Corpus([tmp_path / "first", tmp_path / "folder"], 5)
    windows = {bytes(row.tolist()) for row in corpus.sample((100, 5), (0,))}
    assert windows == {b"abcde", b"bcdef", b"cdefg", b"defgh"}


def test_the_default_is_python_source_and_samples_follow_the_seed():
    corpus = Corpus([], 129)
    assert corpus.size > 2**20
    assert b"def " in bytes(corpus.sample((64, 512), (1, 2)).flatten().tolist())
    assert torch.equal(corpus.sample((2, 3, 9), (1, 2)), corpus.sample((2, 3, 9), (1, 2)))
    assert not torch.equal(corpus.sample((2, 3, 9), (1, 2)), corpus.sample((2, 3, 9), (1, 3)))


def test_ranks_share_out_the_sequences_that_one_rank_would_get():
    corpus = Corpus([], 9)
    parts = [corpus.sample((2, 3, 9), (1, 2), part) for part in range(3)]
    assert torch.equal(torch.cat(parts), corpus.sample((6, 3, 9), (1, 2)))


def test_a_file_larger_than_memory(tmp_path):
    with (tmp_path / "sparse").open("wb") as file:
        file.seek(2**40)
        file.write(b"end")
    assert bytes(Corpus([tmp_path / "sparse"], 9).read(2**40 - 1, 4)) == b"\0end"
    (tmp_path / "sparse").unlink()


def test_missing_empty_and_short_data(tmp_path):
    with pytest.raises(JobError, match=r"cannot read nowhere\.txt: No such file"):
        Corpus([Path("nowhere.txt")], 9)
    (tmp_path / "text").write_text("abc")
    (tmp_path / "empty").mkdir()
    with pytest.raises(JobError, match="empty holds no text"):
        Corpus([tmp_path / "text", tmp_path / "empty"], 2)
    with pytest.raises(JobError, match="holds 3 bytes, but one sequence takes 9"):
        Corpus([tmp_path / "text"], 9)
