from pathlib import Path

import pytest

from moe_fp8.recipes import RECIPES
from moe_fp8.training.job import Job, JobError, built_in_config, load_job

CLEAN = "moe_fp8: bf16\nlr: 0.0001\nsteps: 1000\nbias: true\ndata: [Été.txt]\n"


def load(tmp_path, content, *overrides):
    path = tmp_path / "job.yaml"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return load_job(path, overrides)


@pytest.mark.parametrize("config", sorted(built_in_config().parent.glob("*.yaml")), ids=lambda path: path.name)
def test_shipped_configs_load(config):
    assert load_job(config).moe_fp8 == "blockwise"


def test_the_defaults_are_the_built_in_job():
    assert load_job(built_in_config()) == Job()


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("0.0001", "1e-4").replace("1000\n", "1e3\n"),
        CLEAN.replace("1000\n", "1_000\n").replace("true", "Yes"),
        CLEAN.replace("bf16", "BF16").replace("true", "TRUE"),
        CLEAN.replace("[Été.txt]", "Été.txt"),
    ],
)
def test_files_as_people_save_them(tmp_path, content):
    assert load(tmp_path, content) == Job(moe_fp8="bf16", lr=1e-4, steps=1000, bias=True, data=[Path("Été.txt")])


@pytest.mark.parametrize("off", ["off", "OFF", "false", "no", "none", "null", "~"])
def test_ways_to_write_off(tmp_path, off):
    assert load(tmp_path, f"moe_fp8: {off}").moe_fp8 == load(tmp_path, CLEAN, f"moe_fp8={off}").moe_fp8 == "off"


def test_null_paths_are_the_defaults(tmp_path):
    assert load(tmp_path, "data: ~\nlog: null\nsave: NULL") == Job()


def test_overrides(tmp_path):
    job = load(tmp_path, CLEAN, "lr=3e-4", "steps=2e3", "bias=False", "data=[a=b.txt, 2024]", "log=Out/1.jsonl")
    assert (job.lr, job.steps, job.bias) == (3e-4, 2000, False)
    assert (job.data, job.log) == ([Path("a=b.txt"), Path("2024")], Path("Out/1.jsonl"))
    assert load(tmp_path, CLEAN, "data=007").data == [Path("007")]


@pytest.mark.parametrize(
    ("content", "overrides", "message"),
    [
        ("hiden_size: 64", [], "unknown key 'hiden_size'. Did you mean 'hidden_size'"),
        ("Steps: 5", [], "unknown key 'Steps'. Did you mean 'steps'"),
        (CLEAN, ["zzz=1"], "unknown key 'zzz'. The keys are: moe_fp8, "),
        (CLEAN, ["steps"], "Expected key=value, not 'steps'"),
        (CLEAN, ["steps=many"], "steps = 'many'"),
        ("steps: 0", [], "steps = .*greater than or equal to 1"),
        ("steps: 2.5", [], "steps = .*2.5"),
        ("steps: true", [], "steps = .*[Tt]rue"),
        ("steps:", [], "steps = "),
        ("data:", [], "data = '': a path cannot be empty"),
        (CLEAN, ["log="], "log = '': a path cannot be empty"),
        ("lr: nan", [], "lr = .*finite"),
        ("hidden_size: 100", [], "hidden_size = .*multiple of 16"),
        ("moe_fp8: blockwize", [], f"moe_fp8 = 'blockwize': choose from: {', '.join(RECIPES)}, off"),
        ("moe_fp8:", [], "moe_fp8 = '': choose from"),
        ("moe_router_topk: 5", [], r"moe_router_topk \(5\) exceeds num_experts \(4\)"),
        ("num_attention_heads: 3", [], "num_attention_heads"),
        ("expert_model_parallel_size: 3", [], "expert_model_parallel_size must divide num_experts"),
        ("expert_tensor_parallel_size: 3", [], "expert_tensor_parallel_size must divide moe_ffn_hidden_size / 16"),
        ("expert_tensor_parallel_size: 2", ["bias=true"], "bias with an expert_tensor_parallel_size"),
        ("tensor_model_parallel_size: 2", ["seq_length=9"], "tensor_model_parallel_size must divide seq_length"),
        ("pipeline_model_parallel_size: 3", [], "pipeline_model_parallel_size must divide num_layers"),
        ("virtual_pipeline_model_parallel_size: 2", [], "needs a pipeline_model_parallel_size above 1"),
        ("overlap_param_gather: true", [], "overlap_param_gather needs overlap_grad_reduce"),
        ("save_interval: 5", [], "save_interval needs save"),
        ("save:", [], "save = '': a path cannot be empty"),
        ("steps: 1\nsteps: 2", [], 'duplicate key "steps"'),
        ("steps: [1", [], "Cannot read .*job.yaml"),
        ("steps=1", [], "must hold `key: value` lines"),
        ("", [], "holds nothing"),
        ("steps: !!python/object/apply:os.getpid []", [], "steps = |python/object"),
        ("# Été\nsteps: 1".encode("cp1252"), [], "Cannot read .*job.yaml.* UTF-8"),
    ],
)
def test_mistakes_are_named(tmp_path, content, overrides, message):
    with pytest.raises(JobError, match=f"(?s){message}"):
        load(tmp_path, content, *overrides)
