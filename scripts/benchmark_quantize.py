"""Time the public quantize functions against a plain copy."""

import functools
from collections.abc import Iterator
from pathlib import Path

import torch
import typer
from timing import Step, check_card, profile_ms, routed_counts, wall_ms, write_results

import moe_fp8
from moe_fp8.formats import FORMATS, Format

# Rows, columns, members.
SHAPES = ((65536, 2048, 16), (32768, 7168, 8), (50001, 2880, 128), (4096, 1408, 8), (64, 512, 4))


def cases(group: moe_fp8.GroupedTensor, format: Format) -> Iterator[tuple[str, float, Step]]:
    """Each case's name, the bytes that must move for each BF16 element with scales left out, and its call."""
    code = 0.5 if format.packed else 1
    read = 4 if format.needs_tensor_amax else 2  # A scale for the whole tensor takes a pass of its own.
    grouped = functools.partial(moe_fp8.grouped_quantize, group, format)
    yield "row", read + code, grouped
    read = 4 if format.per_row else read  # So does one for a whole column.
    yield "row + column + dbias", read + 2 * code, functools.partial(grouped, columnwise=True, dbias=True)
    yield "quantize", 2 + 2 * format.needs_tensor_amax + code, functools.partial(moe_fp8.quantize, group.values, format)
    yield "dequantize", 2 + code, moe_fp8.quantize(group.values, format).dequantize


def main(out: Path = Path("runs/quantize.json")) -> None:
    health, results = [check_card()], []
    for rows, cols, members in SHAPES:
        x = torch.randn(rows, cols, device="cuda", dtype=torch.bfloat16)
        group = moe_fp8.GroupedTensor(x, routed_counts(rows, members).cuda())
        copy_rate = 2 * x.nbytes / wall_ms(functools.partial(torch.empty_like(x).copy_, x), 0.1) / 1e6
        for format in FORMATS.values():
            for case, size, step in cases(group, format):
                wall = wall_ms(step, 0.04)
                busy, _ = profile_ms(step, wall, 0.01)
                what = {"rows": rows, "cols": cols, "members": members, "format": format.name, "case": case}
                times = {"wall_us": round(1000 * wall, 1), "busy_us": round(1000 * busy, 1)}
                rates = {"copy_gb_s": round(copy_rate), "of_copy": round(size * x.numel() / wall / 1e6 / copy_rate, 3)}
                results.append(what | times | rates)
                print(*results[-1].values())
    write_results(out, [*health, check_card()], results=results)


if __name__ == "__main__":
    typer.run(main)
