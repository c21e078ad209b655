from dataclasses import dataclass


@dataclass(frozen=True)
class SchedulerSettings:
    num_blocks: int
    block_size: int
    max_model_len: int
    max_num_seqs: int
    max_num_batched_tokens: int
    enable_prefix_caching: bool = True
    speculative_tokens: int = 0  # the most drafts for one sequence in one step
    cheap_step_tokens: int = 24  # up to here a step mostly reads weights, so drafts cost little
    adapter_slots: int = 0  # for adapters that come on demand
    tower: str = ""  # the digest of the model's vision tower, if it takes images
    whole_images: bool = False  # an image's tokens attend both ways, so they share a chunk

    @property
    def context_tokens(self) -> int:
        """The longest sequence that can ever fit. Its last token needs no KV."""
        return min(self.max_model_len, self.num_blocks * self.block_size + 1)

    def blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.block_size)
