"""transformers' own Trainer with its default settings, on random tokens. It prints its samples/s.

python benchmarks/trainer.py MODEL_FOLDER GLOBAL_BATCH LENGTH STEPS WARMUP_STEPS
"""

import os
import sys
import time
from typing import Any

import torch
import transformers


class Clock(transformers.TrainerCallback):
    def __init__(self) -> None:
        self.step_ends: list[float] = []

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.step_ends.append(time.perf_counter())


def main(folder: str, batch: int, length: int, steps: int, warmup_steps: int) -> None:
    config = transformers.AutoConfig.from_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_config(config)
    ids = torch.randint(config.vocab_size, (batch * (warmup_steps + steps), length))
    workers = int(os.environ.get("WORLD_SIZE", 1))
    arguments = transformers.TrainingArguments(
        per_device_train_batch_size=batch // workers,
        max_steps=warmup_steps + steps,
        weight_decay=0.01,
        use_cpu=True,
        ddp_backend="gloo" if workers > 1 else None,
        report_to="none",
        save_strategy="no",
        disable_tqdm=True,
    )
    clock = Clock()
    samples = [{"input_ids": row, "labels": row} for row in ids]
    trainer = transformers.Trainer(model, arguments, train_dataset=samples, callbacks=[clock])
    trainer.train()
    if trainer.is_world_process_zero():
        print(batch * steps / (clock.step_ends[-1] - clock.step_ends[warmup_steps - 1]))


if __name__ == "__main__":
    main(sys.argv[1], *map(int, sys.argv[2:]))
