from pathlib import Path

from ...programs import cpu_ranks, succeeds

FOLDER = Path(__file__).with_name("on_ranks")


@cpu_ranks
def test_on_one_two_and_four_ranks(tmp_path):
    names = "sharding", "layouts", "dispatch", "flags", "recipe_state", "quantized", "offloading", "dense", "attention"
    files = [FOLDER / f"{name}.py" for name in names]
    done = succeeds("-c", f"from {__package__}.on_ranks.launch import main; main()", tmp_path, *files, gpu=False)
    assert done.stdout.count(" passed") == 4
