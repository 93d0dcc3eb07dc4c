"""What the forks of `kit` would each import."""

import torch._dynamo
import torch.distributed.fsdp  # noqa: F401

from diff_corpus import hosts, kit, loops  # noqa: F401
