"""`moe-fp8 parity` as a script, for launchers that want a file."""

import typer

from moe_fp8.cli.parity import parity

if __name__ == "__main__":
    typer.run(parity)
