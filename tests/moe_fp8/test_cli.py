import json

import pytest
import torch
from typer.testing import CliRunner

from moe_fp8.cli import app

from ..programs import python, succeeds


def read_log(path):
    header, *steps = map(json.loads, path.read_text().splitlines())
    return header["job"], steps


def test_the_built_in_job_learns(tmp_path):
    done = succeeds("-m", "moe_fp8", "train", "steps=15", cwd=tmp_path)
    (log,) = (tmp_path / "runs").iterdir()
    job, steps = read_log(log)
    assert (job["moe_fp8"], [step["step"] for step in steps]) == ("blockwise", list(range(1, 16)))
    assert steps[-1]["loss"] < 0.75 * steps[0]["loss"]
    assert min(steps[-1]["tokens_per_second"], steps[-1]["peak_memory_mib"]) > 0
    assert ("with FP8 emulated" in done.stdout) != torch.cuda.is_available()
    assert done.stderr.count("moe-fp8: 2 MoE layers use blockwise on") == 1


def test_a_diverging_job_stops_and_leaves_a_valid_log(tmp_path):
    done = python("-m", "moe_fp8", "train", "lr=1e30", "warmup_steps=0", "log=log", cwd=tmp_path)
    assert done.returncode == 2
    assert "Is lr too high?" in done.stderr
    assert "NaN" not in (tmp_path / "log").read_text()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["nowhere.yaml"], "Cannot read nowhere.yaml"),
        (["stepz=3"], "Did you mean 'steps'?"),
        (["data=nowhere.txt"], "cannot read nowhere.txt"),
        (["expert_model_parallel_size=2"], "must divide the number of ranks, which is 1"),
        (["log=."], "log: cannot write ."),
    ],
)
def test_mistakes_get_a_message_and_no_traceback(arguments, message):
    result = CliRunner().invoke(app, ["train", *arguments])
    assert result.exit_code == 2
    assert message in result.output


def test_importing_the_package_loads_no_host_framework():
    program = "import sys, moe_fp8.cli, moe_fp8.integrations.megatron; print('megatron' in sys.modules)"
    assert succeeds("-c", program).stdout.strip() == "False"
