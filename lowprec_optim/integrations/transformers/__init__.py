"""What is particular to the Trainer of transformers. `lp.hf` is its public face."""
