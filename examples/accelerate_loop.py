"""A training loop of your own: tune a text model on one long file, with each sequence split over the ranks.

accelerate launch --config_file accelerate_configs/cpu_2.yaml examples/accelerate_loop.py
"""

import argparse
from pathlib import Path

import torch
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer, get_linear_schedule_with_warmup, set_seed

from hf_cp_trainer import ContextParallelAccelerator


def mean_loss(accelerator: ContextParallelAccelerator, model: torch.nn.Module, loader: DataLoader) -> float:
    """Return the mean loss of the loader's sequences, with each counted once."""
    model.eval()
    losses = []
    for input_ids in loader:
        with torch.no_grad(), accelerator.context_parallel():
            loss = model(input_ids=input_ids, labels=input_ids).loss
        losses.append(accelerator.gather_for_metrics(loss.repeat(len(input_ids))))
    model.train()
    return torch.cat(losses).mean().item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--text", type=Path, default=Path(__file__).parents[1] / "README.md")
    parser.add_argument("--length", type=int, default=256, help="tokens in a sequence")
    parser.add_argument("--output_dir", default="outputs/accelerate_loop")
    args = parser.parse_args()

    accelerator = ContextParallelAccelerator(gradient_accumulation_steps=2)  # `cp_size` comes from the launch config
    set_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    model.activation_checkpointing_enable()
    tokens = torch.tensor(tokenizer(args.text.read_text(encoding="utf-8-sig")).input_ids)
    sequences = [sequence for sequence in tokens.split(args.length) if len(sequence) > 1]
    loader = DataLoader(sequences, shuffle=True)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    schedule = get_linear_schedule_with_warmup(optimizer, 0, len(loader) / accelerator.gradient_accumulation_steps)
    model, optimizer, loader, schedule = accelerator.prepare(model, optimizer, loader, schedule)
    accelerator.print(accelerator.sharded_model)

    before = mean_loss(accelerator, model, loader)
    for input_ids in loader:
        with accelerator.accumulate(model):
            with accelerator.context_parallel():
                accelerator.backward(model(input_ids=input_ids, labels=input_ids).loss)
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
    after = mean_loss(accelerator, model, loader)
    accelerator.print(f"Evaluation loss: {before:.3f} before, {after:.3f} after")

    weights = accelerator.get_state_dict(model)  # every rank takes part, and the first gets them
    if accelerator.is_main_process:
        model.save_pretrained(args.output_dir, state_dict=weights)
        tokenizer.save_pretrained(args.output_dir)
    accelerator.end_training()


if __name__ == "__main__":
    main()
