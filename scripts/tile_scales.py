"""Compare tile scales with 128×1 scales for the weight gradient's activations, on normal values with outliers."""

import torch

from moe_fp8.parity.errors import column_errors

ROWS, COLS = 1024, 512
OUTLIERS = {
    "one value": (0, 0),
    "one value in every tile": (slice(None, None, 128), slice(None, None, 128)),
    "one channel": (slice(None), 0),
    "one token": (0, slice(None)),
}


def main() -> None:
    torch.manual_seed(0)
    grad, normal = torch.randn(2, ROWS, COLS)
    print("Error of the mean column among the 128 that share tiles with an outlier: tile scales / 128×1 scales")
    for name, place in OUTLIERS.items():
        cells = []
        for size in (1, 1e3, 1e4, 3e4, 1e5):
            x = normal.clone()
            x[place] = size * x[place].sign()
            tiles, vectors = column_errors(grad, x)[:, :128].mean(1).tolist()
            cells.append(f"{size:.0e}: {tiles:5.1%} / {vectors:.1%}")
        print(f"{name:24}", *cells, sep="   ")


if __name__ == "__main__":
    main()
