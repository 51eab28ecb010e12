"""An ordinary script for transformers' Trainer, which knows nothing of ddlbench.

torchrun --standalone --nproc-per-node 2 train_transformers.py --batch-size 8

Its model is a tiny Llama with random weights, so nothing is downloaded. It needs accelerate.
"""

import argparse
import tempfile
import time

import torch
from transformers import (
    LlamaConfig,
    LlamaForCausalLM,
    Trainer,
    TrainerCallback,
    TrainingArguments,
    set_seed,
)


class PrintTimes(TrainerCallback):
    began = time.perf_counter()

    def on_step_end(self, args, state, control, **_):
        if state.is_world_process_zero:
            print(f"step {state.global_step} at {time.perf_counter() - self.began:.4f} s")


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--batch-size", type=int, default=8, help="for each worker")
    parser.add_argument("--accumulation", type=int, default=1)
    parser.add_argument("--samples", type=int, default=1024)
    parser.add_argument("--epochs", type=int, default=10)
    arguments = parser.parse_args()

    set_seed(0)
    config = LlamaConfig(
        vocab_size=512,
        hidden_size=128,
        intermediate_size=256,
        num_hidden_layers=2,
        num_attention_heads=4,
    )
    texts = torch.randint(config.vocab_size, (arguments.samples, 64))
    settings = TrainingArguments(
        output_dir=tempfile.gettempdir(),
        per_device_train_batch_size=arguments.batch_size,
        gradient_accumulation_steps=arguments.accumulation,
        num_train_epochs=arguments.epochs,
        # Without this, each process on a machine that has no GPU would train alone.
        use_cpu=not torch.cuda.is_available(),
        ddp_find_unused_parameters=False,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    trainer = Trainer(
        model=LlamaForCausalLM(config),
        args=settings,
        train_dataset=[{"input_ids": text, "labels": text} for text in texts],
        callbacks=[PrintTimes()],
    )
    trainer.train()


if __name__ == "__main__":
    main()
