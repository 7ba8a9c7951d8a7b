"""Time `grouped_quantize` against a plain copy."""

import functools
from pathlib import Path

import torch
import typer
from timing import check_card, profile_ms, routed_counts, wall_ms, write_results

import moe_fp8

SHAPES = ((65536, 2048, 16), (32768, 7168, 8), (50001, 2880, 128), (4096, 1408, 8))  # Rows, columns, members.
# The bytes that must move for each BF16 element, scales left out, and the arguments.
CASES: dict[str, tuple[int, dict[str, bool]]] = {
    "row": (3, {}),
    "row + column": (4, {"columnwise": True}),
    "row + column + dbias": (4, {"columnwise": True, "dbias": True}),
}


def main(out: Path = Path("runs/quantize.json")) -> None:
    health, results = [check_card()], []
    for rows, cols, members in SHAPES:
        x = torch.randn(rows, cols, device="cuda", dtype=torch.bfloat16)
        group = moe_fp8.GroupedTensor(x, routed_counts(rows, members).cuda())
        copy_rate = 2 * x.nbytes / wall_ms(functools.partial(torch.empty_like(x).copy_, x), 0.1) / 1e6
        for case, (size, options) in CASES.items():
            step = functools.partial(moe_fp8.grouped_quantize, group, "blockwise", **options)
            wall = wall_ms(step, 0.1)
            busy, _ = profile_ms(step, wall)
            rate = size * x.numel() / wall / 1e6
            shape = {"rows": rows, "cols": cols, "members": members, "case": case}
            times = {"wall_us": round(1000 * wall, 1), "busy_us": round(1000 * busy, 1)}
            rates = {"gb_s": round(rate), "copy_gb_s": round(copy_rate), "of_copy": round(rate / copy_rate, 3)}
            results.append(shape | times | rates)
            print(*results[-1].values())
    write_results(out, [*health, check_card()], results=results)


if __name__ == "__main__":
    typer.run(main)
