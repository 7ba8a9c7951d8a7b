"""`moe-fp8 export`, from checkpoints with Megatron's keys. Those that Megatron wrote are tested beside the plugin."""

import json
import os
import pickle

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.distributed import checkpoint
from typer.testing import CliRunner

from moe_fp8 import SafetensorsWeights, quantize
from moe_fp8.cli import app
from moe_fp8.huggingface import writing

from ..tensors import assert_same_bits, imported_weight, random_values

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")
FC1, FC2 = (f"decoder.layers.mlp.experts.experts.linear_fc{number}.weight" for number in "12")
DENSE = "model.layers.0.self_attn.q_proj"
QUANTIZATION = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def save(state, folder="saved"):
    checkpoint.save(state, checkpoint_id=folder, no_dist=True)


@pytest.fixture
def experts(in_a_folder):
    """Two layers of three experts, whose gate ends inside a block. Returns their weights by Hugging Face name."""
    gate, up, down = random_values(2, 3, 192, 144), random_values(2, 3, 192, 144), random_values(2, 3, 144, 192)
    save({FC1: torch.cat([gate, up], 2), FC2: down, f"optimizer.state.exp_avg.{FC2}": down + 1})
    return {
        f"model.layers.{layer}.mlp.experts.{expert}.{name}_proj.weight": weight[layer, expert].clone()
        for name, weight in {"gate": gate, "up": up, "down": down}.items()
        for layer in range(2)
        for expert in range(3)
    }


def export(*arguments, status=0):
    result = CliRunner().invoke(app, ["export", *arguments], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


def refused(*options, source="saved"):
    before = sorted(os.listdir())
    message = export(source, "out", *options, status=2)
    assert sorted(os.listdir()) == before
    return message


def make_base(folder, weights, **config):
    folder.mkdir()
    save_file({name: torch.zeros_like(weight) for name, weight in weights.items()}, folder / "model.safetensors")
    config = json.dumps({"num_hidden_layers": 2} | config, indent=1)
    (folder / "config.json").write_text(config, encoding="utf-8-sig", newline="\r\n")


def test_the_files_have_the_published_layout_and_read_back(experts, tmp_path, monkeypatch):
    monkeypatch.setattr(writing, "FILE_BYTES", 100_000)
    assert "Wrote 6 experts" in export("saved", "out")
    index = json.loads((tmp_path / "out" / "model.safetensors.index.json").read_text())
    files = {file.name: load_file(file) for file in (tmp_path / "out").glob("*.safetensors")}
    assert sorted(files) == [f"model-0000{number}-of-00006.safetensors" for number in range(1, 7)]
    assert index["weight_map"] == {name: file for file, tensors in files.items() for name in tensors}
    assert index["metadata"]["total_size"] == 18 * (192 * 144 + 16)
    assert len({file.stat().st_mode for file in (tmp_path / "out").iterdir()}) == 1
    read = SafetensorsWeights("out")
    assert read.keys() == experts.keys()
    for name, weight in experts.items():
        stored = files[index["weight_map"][name]]
        assert (stored[name].dtype, stored[f"{name}_scale_inv"].dtype) == (torch.float8_e4m3fn, torch.float32)
        assert_same_bits(read[name], quantize(weight, "blockwise_2d"))


def test_quantized_weights_keep_their_codes():
    gate, up, down = (imported_weight(128, 128) for _ in range(3))
    save({FC1: torch.cat([gate, up])[None, None], FC2: down[None, None]})
    export("saved", "out")
    for name, weight in {"gate": gate, "up": up, "down": down}.items():
        assert_same_bits(SafetensorsWeights("out")[f"model.layers.0.mlp.experts.0.{name}_proj.weight"], weight)


def test_a_base_supplies_the_rest(experts, tmp_path):
    make_base(tmp_path / "base", experts | {f"{DENSE}.weight": torch.ones(4, 4), "model.norm.weight": torch.ones(4)})
    for name in ("tokenizer.json", "pytorch_model.bin"):
        (tmp_path / "base" / name).write_text(name)
    assert "are those of base" in export("saved", "out", "--base", "base")
    kept = dict.fromkeys(["modules_to_not_convert", "ignored_layers"], ["lm_head", DENSE])  # noqa: RUF024
    config = json.loads((tmp_path / "out" / "config.json").read_text())
    assert config == {"num_hidden_layers": 2, "quantization_config": QUANTIZATION | kept}
    assert (tmp_path / "out" / "tokenizer.json").read_text() == "tokenizer.json"
    assert not (tmp_path / "out" / "pytorch_model.bin").exists()
    read = SafetensorsWeights("out")
    assert read.keys() - experts.keys() == {f"{DENSE}.weight", "model.norm.weight"}
    assert torch.equal(read[f"{DENSE}.weight"], torch.zeros(4, 4))
    for name, weight in experts.items():
        assert_same_bits(read[name], quantize(weight, "blockwise_2d"))


def test_an_fp8_base_keeps_its_other_codes_and_mixtral_its_names(experts, tmp_path):
    def renamed(name):
        for ours, theirs in (("mlp", "block_sparse_moe"), ("gate_proj", "w1"), ("up_proj", "w3"), ("down_proj", "w2")):
            name = name.replace(ours, theirs)
        return name

    dense = imported_weight(128, 256)
    make_base(tmp_path / "base", {renamed(name): w for name, w in experts.items()}, quantization_config=QUANTIZATION)
    save_file({f"{DENSE}.weight": dense.codes, f"{DENSE}.weight_scale_inv": dense.scales}, "base/dense.safetensors")
    export("saved", "out", "--base", "base")
    read = SafetensorsWeights("out")
    assert_same_bits(read[f"{DENSE}.weight"], dense)
    assert DENSE not in (tmp_path / "out" / "config.json").read_text()
    for name, weight in experts.items():
        assert_same_bits(read[renamed(name)], quantize(weight, "blockwise_2d"))


@pytest.mark.parametrize(
    ("changes", "config", "message"),
    [
        ({"0.up_proj.weight": torch.ones(8, 8)}, {}, "is [8, 8], not [192, 144]"),
        ({"0.up_proj.weight": None}, {}, "it lacks model.layers.1.mlp.experts.0.up_proj.weight"),
        ({"gate_up_proj": torch.ones(1)}, {}, "it has model.layers.1.mlp.experts.gate_up_proj"),
        ({}, {"num_hidden_layers": 3}, "it has 3 layers, and the checkpoint 2"),
        ({}, {"quantization_config": {"quant_method": "awq"}}, "quantized in another way"),
    ],
)
def test_a_base_of_another_model_is_refused(experts, changes, config, message, tmp_path):
    weights = experts | {f"model.layers.1.mlp.experts.{name}": weight for name, weight in changes.items()}
    make_base(tmp_path / "base", {name: weight for name, weight in weights.items() if weight is not None}, **config)
    assert message in refused("--base", "base")


def test_nothing_is_overwritten(experts, tmp_path):
    (tmp_path / "out").mkdir()
    export("saved", "out")
    files = {file: file.stat().st_mtime_ns for file in (tmp_path / "out").iterdir()}
    assert "already exists" in refused()
    assert files == {file: file.stat().st_mtime_ns for file in (tmp_path / "out").iterdir()}


def test_a_failure_names_its_cause_and_leaves_nothing(experts, tmp_path, monkeypatch):
    def full_disk(*args):
        raise OSError(28, "No space left on device")

    assert "Cannot read nowhere" in refused(source="nowhere")
    assert "not a torch_dist checkpoint" in refused(source=".")
    assert "config.json: No such file" in refused("--base", "saved")
    save({"embedding.weight": torch.ones(2)}, "dense")
    assert "has no experts" in refused(source="dense")
    save({FC1: torch.ones(1, 1, 16, 16), FC2: torch.full((1, 1, 16, 16), torch.inf)}, "diverged")
    assert "experts.0.down_proj.weight has values that are not finite" in refused(source="diverged")
    monkeypatch.setattr(writing, "write_json", full_disk)
    assert "No space left" in refused()
    os.truncate(tmp_path / "saved" / "__0_0.distcp", 1000)
    assert "__0_0.distcp is damaged" in refused()


def test_the_newest_checkpoint_of_a_folder_is_taken(experts, tmp_path):
    for name in ("job/step_0000002", "job/step_0000011.partial"):
        (tmp_path / name).mkdir(parents=True)
    for name in ("job/step_0000010", "job/iter_0000007"):
        (tmp_path / name).symlink_to(tmp_path / "saved")
    assert "from job/step_0000010" in export("job", "first")
    (tmp_path / "job" / "latest_checkpointed_iteration.txt").write_text("7\r\n", encoding="utf-8-sig")
    assert "from job/iter_0000007" in export("job", "second")


def test_the_index_runs_no_code(experts, tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, ("made",)

    (tmp_path / "saved" / ".metadata").write_bytes(pickle.dumps(MakesAFolder()))
    assert "Cannot read saved/.metadata" in refused()
