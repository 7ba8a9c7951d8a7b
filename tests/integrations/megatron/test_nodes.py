"""`moe-fp8 train` on two nodes: a torchrun agent each, on loopback."""

import contextlib
import json
import os
import subprocess
import sys

import psutil
import torch
from torch.distributed import checkpoint
from torch.distributed.run import parse_args

from ...programs import ROOT, cpu_ranks, environment, free_port

JOB = "hidden_size=64 moe_ffn_hidden_size=64 seq_length=32 steps=6 warmup_steps=2 expert_model_parallel_size=2"
OVERLAP = "overlap_grad_reduce=true overlap_param_gather=true"


@contextlib.contextmanager
def two_agents(module, arguments, folder):
    """Yields them, and kills what is left of them and their ranks without warning."""
    torchrun = f"-m torch.distributed.run --nnodes 2 --master-addr 127.0.0.1 --master-port {free_port()}"
    options = {"cwd": folder, "env": environment(gpu=False), "text": True, "stderr": subprocess.STDOUT}
    commands = (f"{torchrun} --node-rank {node} -m {module} train {JOB} {OVERLAP} {arguments}" for node in (0, 1))
    agents = [psutil.Popen([sys.executable, *line.split()], stdout=subprocess.PIPE, **options) for line in commands]
    try:
        yield agents
    finally:
        running = [agent for agent in agents if agent.poll() is None]
        for process in [*running, *(child for agent in running for child in agent.children(recursive=True))]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        for agent in running:
            agent.communicate()


def train_to_the_end(arguments, folder):
    with two_agents("moe_fp8", arguments, folder) as agents:
        for agent in reversed(agents):  # The first would wait minutes for a second that has failed.
            output = agent.communicate(timeout=600)[0]
            assert agent.returncode == 0, output
    return output


def stored_tensors(folder):
    """As PyTorch reads them, without Megatron."""
    entries = checkpoint.FileSystemReader(folder).read_metadata().state_dict_metadata
    tensors = {
        key: torch.full(entry.size, torch.nan, dtype=entry.properties.dtype)
        for key, entry in entries.items()
        if isinstance(entry, checkpoint.TensorStorageMetadata)
    }
    checkpoint.load(tensors, checkpoint_id=folder, no_dist=True)
    return tensors


def logged_steps(log):
    lines = map(json.loads, log.read_text().splitlines())
    return [(line["step"], line["loss"], line["grad_norm"], line["tokens"]) for line in lines if "step" in line]


@cpu_ranks
def test_a_job_killed_in_a_save_ends_bit_equal_to_one_that_was_not(tmp_path):
    train_to_the_end("save=whole log=whole.jsonl", tmp_path)

    arguments = "save=killed save_interval=2 log=killed.jsonl"
    with two_agents(f"{__package__}.stalling_command", arguments, tmp_path) as agents:
        assert any("stalled in a save" in line for line in agents[0].stdout)
    assert sorted(path.name for path in tmp_path.glob("killed/step*")) == ["step_0000002", "step_0000004.partial"]
    assert any(path.stat().st_size for path in tmp_path.glob("killed/*.partial/*.distcp"))

    assert "Resuming from killed/step_0000002." in train_to_the_end(arguments, tmp_path)
    assert sorted(path.name for path in tmp_path.glob("killed/step*")) == [f"step_000000{step}" for step in (2, 4, 6)]
    whole = logged_steps(tmp_path / "whole.jsonl")
    assert {tokens for *_, tokens in whole} == {2 * 2 * 4 * 32}
    assert logged_steps(tmp_path / "killed.jsonl") == whole[:4] + whole[2:]
    resumed, expected = (stored_tensors(tmp_path / run / "step_0000006") for run in ("killed", "whole"))
    assert expected["optimizer.state.exp_avg.decoder.layers.mlp.experts.experts.linear_fc1.weight"].any()
    torch.testing.assert_close(resumed, expected, rtol=0, atol=0)


def test_the_slurm_script_gives_torchrun_the_nodes_and_the_job(tmp_path):
    for name, body in {"scontrol": "echo first; echo second", "srun": 'printf "%s\\n" "$@"'}.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    slurm = {"SLURM_JOB_NODELIST": "first,second", "SLURM_NNODES": "2", "SLURM_JOB_ID": "7"}
    command = [ROOT / "scripts" / "train.slurm", "my job.yaml", "save=here"]
    words = subprocess.check_output(command, env=slurm | {"PATH": f"{tmp_path}:{os.defpath}"}, text=True).splitlines()
    given = parse_args(words[words.index("torchrun") + 1 :])
    assert (given.nnodes, given.rdzv_endpoint, given.rdzv_id) == ("2", "first:29500", "7")
    assert [given.training_script, *given.training_script_args] == ["moe_fp8", "train", "my job.yaml", "save=here"]
