"""Compare a pretrained model's loss with FP8 experts against BF16, then fine-tune its experts for one step."""

import pydoc_data.topics
from pathlib import Path

import torch
import typer
from transformers import AutoModelForCausalLM, AutoTokenizer

import moe_fp8.integrations.transformers  # noqa: F401

TOLERANCE = 0.01


def main(
    name: str = "ibm-granite/granite-3.1-1b-a400m-instruct",
    text: Path | None = None,
    tokens: int = 512,
    lr: float = 0.05,
) -> None:
    """Without --text, the text is a chapter of Python's language reference."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    words = text.read_text(encoding="utf-8-sig") if text else pydoc_data.topics.topics["execmodel"]
    ids = AutoTokenizer.from_pretrained(name)(words, return_tensors="pt").input_ids[:, :tokens].to(device)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16, experts_implementation="eager").to(device)
    for key, parameter in model.named_parameters():
        parameter.requires_grad_(".experts." in key)

    def loss(label: str) -> torch.Tensor:
        value = model(ids, labels=ids, use_cache=False).loss
        print(f"{label}: loss {value.item():.4f} on {ids.numel()} tokens", flush=True)
        return value

    with torch.no_grad():
        bf16 = loss("BF16").item()
        model.set_experts_implementation("moe_fp8")
        difference = loss("FP8").item() / bf16 - 1
    print(f"FP8 differs by {difference:+.2%}", flush=True)

    model.float()  # BF16 weights would round most of a small step away.
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    model.set_experts_implementation("eager")
    (expected,) = torch.autograd.grad(loss("FP32"), trained[0])  # It has come back through every layer.
    model.set_experts_implementation("moe_fp8")
    before = loss("FP8 from FP32 weights")
    before.backward()
    cosine = torch.cosine_similarity(trained[0].grad.flatten(), expected.flatten(), dim=0)
    norm = torch.nn.utils.clip_grad_norm_(trained, 1.0)
    print(f"Gradient norm {norm:.2f}; cosine with FP32 in the first experts {cosine:.3f}", flush=True)
    torch.optim.SGD(trained, lr).step()  # Adam's state would double the memory.
    with torch.no_grad():
        after = loss("FP8 after one step")
    if not abs(difference) <= TOLERANCE:
        raise SystemExit(f"The FP8 loss is not within {TOLERANCE:.0%} of the BF16 loss.")
    if not after < before:
        raise SystemExit("The step did not lower the loss.")


if __name__ == "__main__":
    typer.run(main)
