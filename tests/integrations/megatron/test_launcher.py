"""`-m moe_fp8.integrations.megatron` around a script that knows nothing of the plugin."""

import pytest

from ...programs import python, succeeds

LAUNCHER = "-m", "moe_fp8.integrations.megatron"
SCRIPT = """
import sys
import torch
import beside_the_script

if not torch.cuda.is_available():
    from moe_fp8.integrations.megatron.cpu import emulate_cuda
    emulate_cuda()

from megatron.core import parallel_state, tensor_parallel
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.transformer import TransformerConfig

if __name__ == "__main__":
    torch.distributed.init_process_group("gloo")
    parallel_state.initialize_model_parallel()
    tensor_parallel.model_parallel_cuda_manual_seed(0)
    config = TransformerConfig(num_layers=1, hidden_size=32, num_attention_heads=2, num_moe_experts=2)
    model = GPTModel(config, get_gpt_layer_local_spec(num_experts=2, moe_grouped_gemm=False), 128, 8)
    print(sys.argv[1:], type(model.decoder.layers[0].mlp.experts).__module__)
"""


@pytest.mark.parametrize(
    ("flag", "package", "line"),
    [
        (["--moe-fp8", "Blockwise", "--moe-fp8-dense"], "moe_fp8.", "1 MoE layer uses blockwise"),
        ([], "megatron.", "is not given"),
    ],
)
def test_the_flag_switches_the_experts_and_the_script_keeps_its_arguments(tmp_path, flag, package, line):
    (tmp_path / "train.py").write_text(SCRIPT)
    (tmp_path / "beside_the_script.py").touch()
    done = succeeds(*LAUNCHER, tmp_path / "train.py", "--moe", "1", *flag, "--help", ranks=1)
    assert f"['--moe', '1', '--help'] {package}" in done.stdout
    assert line in done.stderr
    assert ("2 dense projections use blockwise" in done.stderr) == bool(flag)


def test_emulation_can_be_asked_for(tmp_path):
    (tmp_path / "train.py").write_text("from moe_fp8 import backends; print(backends.support('blockwise', 'sm80'))")
    assert "FP8 emulated" in succeeds(*LAUNCHER, tmp_path / "train.py", "--moe-fp8-emulate").stdout


@pytest.mark.parametrize(
    ("script", "flag", "message"),
    [
        ("train.py", "--moe-fp8=blockwise", "built no MoE layer"),
        ("train.py", "--moe-fp8=e4m3", "Unknown recipe 'e4m3'"),
        ("train.py", "--moe-fp8-dense", "--moe-fp8-dense needs --moe-fp8"),
        ("trian.py", "--moe-fp8=blockwise", "must be a training script, not trian.py"),
    ],
)
def test_mistakes_are_errors(tmp_path, script, flag, message):
    (tmp_path / "train.py").write_text("raise SystemExit(0)")
    done = python(*LAUNCHER, script, flag, cwd=tmp_path)
    assert done.returncode
    assert message in done.stderr
