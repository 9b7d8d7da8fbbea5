"""accelerate and Lightning."""

import ast
import pkgutil
import re
import shlex

import accelerate
import lightning
import pytest
import torch
from torch import nn

import lowprec_optim as lp

from ..helpers import ROOT, assert_same, randn, snapshot, train

BATCHES = randn([(4, 6)] * 6)


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 2))


def adamw(model):
    opt = lp.AdamW(model.named_parameters(), lr=0.01, moment_dtype="fp16")
    return opt, torch.optim.lr_scheduler.OneCycleLR(opt, 0.02, total_steps=20)


def assert_16_bits(opt):
    keys = ("moment1", "moment2_root")
    assert {state[key].dtype for state in opt.state.values() for key in keys} == {torch.float16}


def by_hand(clip):
    model = network()
    opt, scheduler = adamw(model)
    for batch in BATCHES:
        opt.zero_grad()
        model(batch).square().mean().backward()
        assert nn.utils.clip_grad_norm_(model.parameters(), clip) > clip
        opt.step()
        scheduler.step()
    return opt


class Accelerated:
    def __init__(self):
        self.accelerator, model = accelerate.Accelerator(cpu=True), network()
        self.model, self.opt, self.scheduler = self.accelerator.prepare(model, *adamw(model))

    def train(self, batches):
        for batch in batches:
            self.opt.zero_grad()
            self.accelerator.backward(self.model(batch).square().mean())
            self.accelerator.clip_grad_norm_(self.model.parameters(), 0.01)
            self.opt.step()
            self.scheduler.step()
        return self.opt.optimizer


def test_accelerate_resumes_exactly(tmp_path):
    first, second = Accelerated(), Accelerated()
    first.train(BATCHES[:3])
    first.accelerator.save_state(tmp_path)
    second.accelerator.load_state(tmp_path)
    assert_16_bits(second.opt)
    assert_same(second.train(BATCHES[3:]), by_hand(clip=0.01))


def test_prepare_leaves_trained_state_alone_and_its_wrapper_saves_and_loads(tmp_path):
    opt = by_hand(clip=0.01)
    before = snapshot(opt)
    wrapper = accelerate.Accelerator(cpu=True).prepare(opt)
    assert_same(opt, before)
    lp.save(wrapper, tmp_path / "file")
    new = Accelerated().opt
    lp.load(new, tmp_path / "file")
    assert_same(new.optimizer, before, parts=("state", "groups"))


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = network()

    def training_step(self, batch):
        return self.model(batch).square().mean()

    def configure_optimizers(self):
        opt, scheduler = adamw(self.model)
        return [opt], [{"scheduler": scheduler, "interval": "step"}]


def fit(folder, batches, epochs, module=None, accumulation=1, **options):
    trainer = lightning.Trainer(
        default_root_dir=folder,
        max_epochs=epochs,
        accelerator="cpu",
        gradient_clip_val=0.01,
        accumulate_grad_batches=accumulation,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(
        module or Module(), torch.utils.data.DataLoader(batches, batch_size=None), **options
    )
    return trainer


@pytest.mark.filterwarnings("ignore::UserWarning:lightning", "ignore::FutureWarning")
def test_lightning_clips_and_resumes_exactly(tmp_path):
    first = fit(tmp_path, BATCHES[:3], epochs=1)
    first.save_checkpoint(tmp_path / "last.ckpt")
    lp.save(first.lightning_module.optimizers(), tmp_path / "file")
    second = fit(tmp_path, BATCHES[3:], epochs=2, ckpt_path=tmp_path / "last.ckpt")
    (opt,) = second.optimizers
    assert_16_bits(opt)
    assert_same(opt, by_hand(clip=0.01))
    lp.load(second.lightning_module.optimizers(), tmp_path / "file")
    assert_same(opt, first.optimizers[0], parts=("state", "groups"))


def wide_network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 64), nn.Tanh(), nn.Linear(64, 64))


@pytest.mark.filterwarnings("ignore::UserWarning:lightning", "ignore::FutureWarning")
def test_8_bit_gradients_are_accumulated_and_clipped_as_in_a_plain_loop(tmp_path):
    def packing(model):
        return lp.AdamW(model.parameters(), lr=0.01, grad_dtype="int8")

    class Packing(Module):
        def configure_optimizers(self):
            return packing(self.model)

    plain = packing(model := wide_network())
    for pair in zip(BATCHES[::2], BATCHES[1::2], strict=True):
        for batch in pair:
            (model(batch).square().mean() / 2).backward()
        assert type(model[2].weight.grad).__name__ == "PackedGrad"
        assert nn.utils.clip_grad_norm_(model.parameters(), 0.01) > 0.01
        plain.step()
        plain.zero_grad()

    accelerator, model = (
        accelerate.Accelerator(cpu=True, gradient_accumulation_steps=2),
        wide_network(),
    )
    model, opt = accelerator.prepare(model, packing(model))
    for batch in BATCHES:
        with accelerator.accumulate(model):
            accelerator.backward(model(batch).square().mean())
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), 0.01)
            opt.step()
            opt.zero_grad()
    accelerator.gradient_accumulation_steps = 1  # All accelerators share it.
    assert_same(opt.optimizer, plain)

    (module := Packing()).model = wide_network()
    trainer = fit(tmp_path, BATCHES, epochs=1, module=module, accumulation=2)
    assert_same(trainer.optimizers[0], plain)


def test_the_recipe_for_kohya_is_a_dotted_path_and_literals():
    page = (ROOT / "docs" / "frameworks.md").read_text(encoding="utf-8")
    found = re.search(r"--optimizer_type (\S+) \\\s+--optimizer_args (.*)", page)
    pairs = [word.split("=") for word in shlex.split(found[2])]
    options = {key: ast.literal_eval(text) for key, text in pairs}
    model = nn.Linear(128, 64).bfloat16()
    opt = train(pkgutil.resolve_name(found[1])(model.parameters(), lr=1e-4, **options), 1)
    assert {opt.state[model.weight][key].dtype for key in ("moment1", "weight_low")} == {torch.int8}


def test_a_limit_that_is_set_on_accelerates_wrapper_clips():
    model = nn.Linear(4, 1, bias=False)
    opt = lp.SGD(model.parameters(), lr=1.0, max_grad_norm=100.0)
    model, opt = accelerate.Accelerator(cpu=True).prepare(model, opt)
    for limit, distance in ((0.01, 0.01), (None, 2.0), (0.5, 0.5)):
        opt.max_grad_norm, before = limit, model.weight.detach().clone()
        model.weight.grad = torch.ones(1, 4)
        opt.step()
        assert float((model.weight.detach() - before).norm()) == pytest.approx(distance, rel=1e-4)


@pytest.mark.parametrize("name", ["Adam", "AdamW", "SGD", "RMSprop", "Muon"])
def test_ours_is_an_instance_of_the_class_that_it_replaces(name):
    assert isinstance(getattr(lp, name)([torch.ones(2, 2)]), getattr(torch.optim, name))


@pytest.mark.parametrize("follower", [lambda opt: None, lp.History, lp.Audit])
def test_a_model_can_be_moved_by_swapping_its_tensors(follower):
    opt, _ = adamw(model := network())
    following = follower(opt)
    train(opt, 3).zero_grad()
    torch.__future__.set_swap_module_params_on_conversion(True)
    try:
        model.double()
    finally:
        torch.__future__.set_swap_module_params_on_conversion(False)
    assert train(opt, 1).state[model[0].weight]["step"] == 4
    assert opt.state_dict()["param_groups"][0]["param_names"][0] == "0.weight"
    del following
