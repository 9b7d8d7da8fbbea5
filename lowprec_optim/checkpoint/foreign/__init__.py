"""Reading what torch, bitsandbytes, torchao and Paddle store."""
