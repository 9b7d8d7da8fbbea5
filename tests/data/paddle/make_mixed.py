"""Writes mixed.pdopt and mixed.npz. Run it where Paddle is installed (last: 3.3.1)."""

from pathlib import Path

import numpy as np
import paddle
from paddle import nn

HERE, SAVED_AFTER, STEPS = Path(__file__).parent, 900, 905

paddle.seed(0)
model = nn.Sequential(
    nn.Embedding(3, 3),
    nn.Linear(3, 3),
    nn.Conv2D(2, 2, 2),
    nn.Conv2DTranspose(2, 3, 2),
    nn.LayerNorm([2, 3]),
    nn.BatchNorm2D(2),
    nn.GroupNorm(1, 2),
    nn.Bilinear(2, 2, 2),
)
params = [param for param in model.parameters() if not param.stop_gradient]
schedule = paddle.optimizer.lr.StepDecay(0.01, step_size=10**6)
optimizer = paddle.optimizer.AdamW(schedule, parameters=params, amsgrad=True)
random, arrays = np.random.default_rng(0), {}
for step in range(1, STEPS + 1):
    # The first parameter gets a gradient only now and then, so it has a step count of its own.
    used = params if step % 3 == 0 or step > SAVED_AFTER else params[1:]
    grads = [random.standard_normal(list(param.shape), dtype=np.float32) for param in used]
    optimizer.clear_grad(set_to_zero=False)
    sum((p * paddle.to_tensor(g)).sum() for p, g in zip(used, grads, strict=True)).backward()
    optimizer.step()
    if step == SAVED_AFTER:
        paddle.save(optimizer.state_dict(), str(HERE / "mixed.pdopt"))
    if step in (SAVED_AFTER, STEPS):
        arrays[f"weight/{step}"] = np.concatenate([param.numpy().ravel() for param in params])
    if step > SAVED_AFTER:
        arrays[f"grad/{step}"] = np.concatenate([grad.ravel() for grad in grads])
np.savez(HERE / "mixed.npz", **arrays)
