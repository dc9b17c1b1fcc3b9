"""How much of the base does each rank hold? Run as `torchrun --nproc-per-node 2 -m benchmarks.sharded_weights`."""

import tempfile

from torch import nn

from adaptgrit.config.files import resolve_train_config
from adaptgrit.system.distributed import joining_world
from adaptgrit.training.set_up import set_up_trainer
from adaptgrit.utils.sizes import MIB


def frozen_bytes(model: nn.Module) -> int:
    """Of the storage that is really allocated, with the embedding taken to be tied to the head."""
    tensors = [getattr(p, "_local_tensor", p) for p in model.parameters() if not p.requires_grad]
    tensors += [layer.quant_state.absmax for layer in model.modules() if hasattr(layer, "quant_state")]
    tensors += [model.sharded_head.shard] if model.sharded_head else []
    return sum({tensor.untyped_storage().data_ptr(): tensor.untyped_storage().nbytes() for tensor in tensors}.values())


def main() -> None:
    for parallel in ("replicate", "shard"):
        with joining_world() as world, tempfile.TemporaryDirectory() as folder:
            flags = {"model": "HuggingFaceTB/SmolLM2-135M", "train_data": [{"text": "a b"}], "output_dir": folder}
            run = set_up_trainer(resolve_train_config(None, flags | {"parallel": parallel}), world=world)
            print(f"{parallel}, rank {world.rank}: {frozen_bytes(run.module.model) / MIB:.1f} MiB", flush=True)


if __name__ == "__main__":
    main()
