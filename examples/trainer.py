"""Hugging Face's Trainer with fp16 moments: `python examples/trainer.py`."""

import tempfile

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

import lowprec_optim as lp

torch.manual_seed(0)
config = GPT2Config(vocab_size=64, n_embd=32, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
counting = [torch.arange(start, start + 16) for start in range(48)]

with tempfile.TemporaryDirectory() as folder:
    args = TrainingArguments(folder, learning_rate=1e-2, max_steps=30, logging_steps=10)
    trainer = Trainer(
        GPT2LMHeadModel(config),
        args,
        train_dataset=[{"input_ids": row, "labels": row} for row in counting],
        optimizer_cls_and_kwargs=lp.hf.optimizer(args, moment_dtype="fp16"),
    )
    trainer.train()
    print(lp.inspect(trainer.optimizer, match="*.attn.*"))
