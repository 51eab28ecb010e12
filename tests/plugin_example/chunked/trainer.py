import torch
import torch.distributed as dist

from chunked import CHUNKS
from ddlbench.errors import Unsupported
from ddlbench.implementations.distributed import Distributed


class Chunked(Distributed):
    def update(self, lr):
        gradients = [p.grad for p in self.module.parameters() if p.requires_grad]
        flat = torch.cat([gradient.flatten() for gradient in gradients])
        chunks = self.setup.config.value_of(CHUNKS)
        if chunks > len(flat):
            raise Unsupported(f"{len(flat)} weights cannot be sent in {chunks} chunks")

        for chunk in flat.tensor_split(chunks):
            dist.all_reduce(chunk)
        flat /= self.share.replicas

        averages = flat.split([gradient.numel() for gradient in gradients])
        for gradient, average in zip(gradients, averages, strict=True):
            gradient.copy_(average.view(gradient.shape))
        super().update(lr)
