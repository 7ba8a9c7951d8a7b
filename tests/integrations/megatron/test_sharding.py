from ...programs import cpu_ranks, succeeds


@cpu_ranks
def test_sharded_experts_and_their_checkpoints_equal_stock(tmp_path):
    done = succeeds("-m", "tests.integrations.megatron.two_ranks", tmp_path, ranks=2, gpu=False)
    assert done.stdout.count("all equal") == 2
