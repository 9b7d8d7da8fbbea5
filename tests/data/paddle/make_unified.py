"""Writes unified/, saved_as.safetensors, plateau.pdopt and unified.npz, all of one run.

Run it where Paddle and PaddleNLP are installed (last: 3.3.1 and 3.0.0b4).
"""

from pathlib import Path

import numpy as np
import paddle
from paddle import nn
from paddlenlp.trainer.unified_checkpoint.load_save_single_card import save_single_card_optimizer
from paddlenlp.transformers import PretrainedConfig, PretrainedModel

HERE = Path(__file__).parent


class Model(PretrainedModel):
    def __init__(self):
        super().__init__(PretrainedConfig())
        self.embed, self.hidden, self.norm = nn.Embedding(4, 4), nn.Linear(4, 4), nn.LayerNorm(4)
        self.norm.bias.stop_gradient = True


def train(steps):
    for _ in range(steps):
        optimizer.clear_grad()
        sum((p * p.sin()).sum() + p.sum() for p in trained).backward()
        optimizer.step()
    return np.concatenate([param.numpy().ravel() for param in model.parameters()])


paddle.seed(0)
model = Model()
trained = [param for param in model.parameters() if not param.stop_gradient]
optimizer = paddle.optimizer.AdamW(0.01, parameters=trained)
before = train(3)
state = optimizer.state_dict()
paddle.save(state, str(HERE / "saved_as.safetensors"), safetensors=True)

schedule = paddle.optimizer.lr.ReduceOnPlateau(0.01)
schedule.step(np.float32(2.5))
paddle.save(state | {"LR_Scheduler": schedule.state_dict()}, str(HERE / "plateau.pdopt"))

# Paddle has no bf16 step on a CPU, so a bf16 copy of the model is given this run's state.
with paddle.utils.unique_name.guard():
    half = Model()
    half.embed.to(dtype="bfloat16")
    half.hidden.to(dtype="bfloat16")
    params = half.parameters()[:-1]
    mixed = paddle.optimizer.AdamW(parameters=params, multi_precision=True)
    mixed.helper = paddle.base.layer_helper.LayerHelper("AdamW")
    mixed._create_accumulators(paddle.base.default_main_program().global_block(), params)
masters = mixed.state_dict()["master_weights"]
for key, value in mixed.state_dict().items():
    if key != "master_weights":
        value.set_value(state[key.replace("_fp32_master_0", "")])
for param, copy in zip(model.parameters(), half.parameters(), strict=True):
    masters.get(copy.name, copy).set_value(param)
(HERE / "unified").mkdir(exist_ok=True)
save_single_card_optimizer(half, mixed, HERE / "unified")

np.savez(HERE / "unified.npz", before=before, after=train(5))
