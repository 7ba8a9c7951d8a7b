"""A job's checkpoints, on one rank."""

import json
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest
import torch
from megatron.core.tensor_parallel import get_cuda_rng_tracker

from moe_fp8.integrations.megatron.trainer import run
from moe_fp8.training.checkpoints import MANIFEST, Checkpoint, CheckpointFolder
from moe_fp8.training.corpus import Corpus
from moe_fp8.training.job import Job, JobError

from ...reference import assert_close
from .models import CORPUS, SPECS, by_grouped_name, experts_of, small_job, trainer

SAMPLES = Path(__file__).with_name("samples")


def train(folder, recipe="blockwise", **fields):
    """Returns the steps that it took, and what it said."""
    job, said = small_job(recipe, save=folder, **{"micro_batches": 1} | fields), []
    with CheckpointFolder(folder, job, CORPUS.size, said.append) as opened:
        return list(run(job, CORPUS, opened)), " ".join(said)


def names(folder):
    return sorted(entry.name for entry in folder.iterdir() if entry.name != ".lock")


@pytest.fixture(scope="module")
def finished(one_rank, tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    return folder, train(folder, steps=5, save_interval=3)[0]


@pytest.fixture
def folder(finished, tmp_path):
    """Holds steps 3 and 5 of a job of five steps."""
    return shutil.copytree(finished[0], tmp_path / "save")


def test_a_finished_job_does_nothing(folder):
    steps, said = train(folder, steps=5)
    assert (steps, names(folder)) == ([], ["step_0000003", "step_0000005"])
    assert "has reached step 5" in said


def test_checkpoints_have_the_file_that_the_oldest_megatron_needs(folder):
    assert "optimizer" in torch.load(folder / "step_0000005" / "common.pt")


@pytest.mark.parametrize("damage", ["shortened", "deleted", "manifest"])
def test_a_damaged_checkpoint_is_set_aside_for_the_one_before(finished, folder, damage):
    file = folder / "step_0000005" / (MANIFEST if damage == "manifest" else "__0_0.distcp")
    file.unlink() if damage == "deleted" else file.write_bytes(file.read_bytes()[:100])
    (folder / "step_0000005.damaged").mkdir()
    steps, said = train(folder, steps=5, save_interval=3)
    assert steps == finished[1][3:]
    assert f"is damaged: {file.name}" in said
    assert names(folder) == ["step_0000003", "step_0000005", "step_0000005.damaged", "step_0000005.damaged1"]


def test_damage_to_all_checkpoints_is_an_error_and_not_a_new_start(folder):
    for manifest in folder.glob(f"*/{MANIFEST}"):
        manifest.unlink()
    with pytest.raises(JobError, match="no whole checkpoint"):
        train(folder)
    assert names(folder) == ["step_0000003", "step_0000005"]


def test_only_the_oldest_checkpoints_and_unfinished_saves_are_deleted(folder):
    for name in ("step_0000006.partial", "notes.partial", "step_0000003.copy"):
        (folder / name).mkdir()
    train(folder, steps=6, keep_checkpoints=2)
    assert names(folder) == ["notes.partial", "step_0000003.copy", "step_0000005", "step_0000006"]


def test_a_failed_save_names_its_cause_and_costs_no_checkpoint(folder, monkeypatch):
    def full_disk(*args, **kwargs):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(torch.distributed.checkpoint.FileSystemWriter, "finish", full_disk)
    with pytest.raises(JobError, match=r"cannot write .*step_0000006.*No space left"):
        train(folder, steps=6, keep_checkpoints=1)
    assert names(folder) == ["step_0000003", "step_0000005", "step_0000006.partial"]


def test_new_settings_take_effect_and_are_reported(folder):
    (sixth, seventh), said = train(folder, "off", steps=7, lr=1e-12)
    assert "moe_fp8 was blockwise and is off" in said
    assert "lr was 0.003 and is 1e-12" in said
    still = trainer("off", micro_batches=1, lr=1e-12)
    still.resume(Checkpoint(folder / "step_0000005", 5, same_ranks=True))
    assert still.step(7).loss == seventh.loss != sixth.loss


@pytest.mark.parametrize("impl", SPECS)
@pytest.mark.parametrize("recipe", ["blockwise", "delayed"])
def test_a_checkpoint_goes_from_stock_to_ours_and_back(impl, recipe, tmp_path_factory):
    def hand_over(source, target, step):
        folder = tmp_path_factory.mktemp("saved")
        source.save(folder)
        target.resume(Checkpoint(folder, step, same_ranks=True))
        assert_close(by_grouped_name(target.chunks[0]), by_grouped_name(source.chunks[0]), 0)

    def adam_state(trained):
        adam = trained.optimizer.chained_optimizers[0].optimizer
        masters = [master for group in adam.param_groups for master in group["params"]]
        return [[master, adam.state[master]["exp_avg"], adam.state[master]["exp_avg_sq"]] for master in masters]

    fields = {"transformer_impl": impl, "micro_batches": 1, "num_layers": 1}
    stock, ours, back = (trainer(switch, **fields) for switch in ("off", recipe, "off"))
    classes = [type(experts_of(each.chunks[0])[0]).__name__ for each in (stock, ours)]
    assert classes[0] == ("SequentialMLP" if impl == "local" else "TEGroupedMLP") != classes[1]
    stock.step(1)
    hand_over(stock, ours, 1)
    hand_over(ours, back, 1)
    torch.testing.assert_close(adam_state(back), adam_state(stock), rtol=0, atol=0)
    ours.step(2)
    hand_over(ours, back, 2)
    assert back.step(3).loss == pytest.approx(ours.step(3).loss, rel=0.01)


def test_what_cannot_be_resumed_is_refused(folder):
    with pytest.raises(JobError, match="holds another model: num_experts was 4 and is 8; activation was swiglu"):
        train(folder, num_experts=8, activation="geglu")
    with pytest.raises(JobError, match="is one checkpoint"):
        train(folder / "step_0000005")
    manifest = folder / "step_0000005" / MANIFEST
    with pytest.raises(JobError, match=f"cannot use .*{MANIFEST}"):
        train(manifest)
    manifest.write_text(json.dumps({"version": 2}))
    with pytest.raises(JobError, match="has version 2"):
        train(folder)
    assert names(folder) == ["step_0000003", "step_0000005"]


def test_a_folder_serves_one_job_at_a_time(folder):
    holder = "import fcntl; lock = open('.lock', 'w'); fcntl.lockf(lock, fcntl.LOCK_EX); print(flush=True); input()"
    with subprocess.Popen([sys.executable, "-c", holder], cwd=folder, stdin=-1, stdout=-1) as other:
        other.stdout.readline()
        with pytest.raises(JobError, match="another running job"):
            train(folder)
        other.communicate(b"\n")


def test_random_numbers_go_on_where_they_were(tmp_path):
    noise = {"hidden_dropout": 0.1, "moe_input_jitter_eps": 0.1}

    def continued(run):
        with torch.random.fork_rng([]), get_cuda_rng_tracker().fork():
            forked = torch.rand(1).item(), torch.rand(1, device=torch.cuda.current_device()).item()
        return forked, run.step(2), torch.rand(1).item()

    first = trainer("blockwise", noise)
    first.step(1)
    first.save(tmp_path)
    expected = continued(first)
    for same_ranks in (True, False):
        second = trainer("blockwise", noise)
        second.resume(Checkpoint(tmp_path, 1, same_ranks))
        assert (continued(second) == expected) == same_ranks


@pytest.mark.parametrize("stateful_norms", [False, True])
def test_the_stored_sample_of_version_1_resumes(tmp_path, monkeypatch, stateful_norms):
    """megatron-core 0.16.1 saved it on the CPU, after 40 steps on this text, without Transformer Engine."""
    if stateful_norms:  # Where that library is installed, the last norm is its own, which has an `_extra_state`.
        monkeypatch.setattr(torch.nn.RMSNorm, "get_extra_state", lambda self: torch.empty(0, dtype=torch.uint8))
        monkeypatch.setattr(torch.nn.RMSNorm, "set_extra_state", lambda self, state: None)
    with tarfile.open(SAMPLES / "job_checkpoint_v1.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    (tmp_path / "text").write_text("abcdefgh" * 50)
    sizes = {"num_layers": 1, "hidden_size": 16, "num_attention_heads": 2, "num_experts": 2, "moe_ffn_hidden_size": 16}
    job, corpus = Job(**sizes, seq_length=16, lr=0.03, steps=42), Corpus([tmp_path / "text"], 17)
    with CheckpointFolder(tmp_path, job, corpus.size, print) as opened:
        steps = list(run(job, corpus, opened))
    assert [step.step for step in steps] == [41, 42]
    assert max(step.loss for step in steps) < 0.1  # An untrained model has 5.5.
