"""`moe-fp8`, except that its second save stops for good once the tensors are written, and before their index is."""

import itertools
import threading

if __name__ == "__main__":
    from torch.distributed.checkpoint import FileSystemWriter

    from moe_fp8.cli import app
    from moe_fp8.integrations.megatron.patching import wrap

    saves = itertools.count(1)

    def finish(original, *args, **kwargs):
        if next(saves) == 2:
            print("stalled in a save", flush=True)
            threading.Event().wait(600)
        return original(*args, **kwargs)

    wrap(FileSystemWriter, "finish", finish)
    app()
