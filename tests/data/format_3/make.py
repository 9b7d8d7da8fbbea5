"""Wrote this folder, as `python -m tests.data.format_3.make`. Once released, never run it again.

Each optimizer took three steps. `<name>.moments.safetensors` has the first two rows of its decoded
moments then, and of the weight after a fourth step from zero.
"""

from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file

import lowprec_optim as lp
from tests.checkpoint.test_released import FORMAT_3, eight_bit, fourth_step
from tests.helpers import moments, train

if __name__ == "__main__":
    here = Path(__file__).parent
    for name in FORMAT_3:
        opt = train(eight_bit(name, moment_dtype="int4"), 3)
        lp.save(opt, here / f"{name}.safetensors")
        if name == "AdamW":
            torch.save(opt.state_dict(), here / "AdamW.pt")
            dcp.save({"optimizer": opt.state_dict()}, checkpoint_id=here / "AdamW.folder")
        record = {key: moment[:2].clone() for key, moment in moments(opt).items()}
        save_file({**record, "after": fourth_step(opt)}, here / f"{name}.moments.safetensors")
