"""Time the import, and the first step of one workload with an empty kernel cache."""

import importlib
import json
import os
import tempfile
import time
from pathlib import Path

import torch
import typer
from timing import write_results


def main(out: Path = Path("runs/startup.json"), workload: str = "gpt-oss-20b-ep2") -> None:
    work, seconds = json.loads(Path(__file__).with_name("workloads.json").read_bytes())[workload], {}
    with tempfile.TemporaryDirectory() as os.environ["TRITON_CACHE_DIR"]:
        start = time.perf_counter()
        moe_fp8 = importlib.import_module("moe_fp8")
        seconds["import after torch"] = time.perf_counter() - start
        sizes = work["experts"], work["hidden"], work["ffn"]
        experts = moe_fp8.GroupedExperts(*sizes, bias=work["bias"], device="cuda", dtype=torch.bfloat16)
        for name, rows in (("first step", 1000), ("second step, other rows", 1234)):
            x = experts.fc1_weight.new_ones((work["experts"] * rows, work["hidden"])).requires_grad_()
            probs, start = x.new_ones(len(x)).requires_grad_(), time.perf_counter()
            experts(x, [rows] * work["experts"], probs).backward(x.detach())
            torch.cuda.synchronize()
            seconds[name] = time.perf_counter() - start
    print(results := {name: round(value, 3) for name, value in seconds.items()})
    write_results(out, [], workload=workload, seconds=results)


if __name__ == "__main__":
    typer.run(main)
