from chunked import CHUNKS
from ddlbench.advisor.costs import GRADIENT_TRAFFIC, CostModel


class ChunkedCosts(CostModel):
    def overheads(self):
        """The seconds of a step beyond compute, by cause."""
        chunks = self.config.value_of(CHUNKS)
        sending = self.transfer("all_reduce", self.gradient_bytes, messages=chunks)
        # The gradient is flattened, divided and copied back.
        copying = self.profile.copy_seconds(3 * self.gradient_bytes)
        return {GRADIENT_TRAFFIC: sending.seconds, "flattening": copying}

    def buffer_bytes(self):
        """The flat copy of the gradient."""
        return self.gradient_bytes
