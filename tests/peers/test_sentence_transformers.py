"""The real sentence-transformers, whose trainer makes its own param groups."""

import datasets
import pytest
import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers import SentenceTransformerTrainer as Trainer
from sentence_transformers import SentenceTransformerTrainingArguments as Arguments
from sentence_transformers.sentence_transformer import losses, modules
from tokenizers import Tokenizer, models, pre_tokenizers

import lowprec_optim as lp

from ..helpers import error, weights

WORDS = ["red", "green", "blue", "black"]


def trainer(folder, as_argument=False):
    torch.manual_seed(0)
    tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}, WORDS[0]))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    layers = [modules.StaticEmbedding(tokenizer, embedding_dim=8), modules.Dense(8, 8)]
    model = SentenceTransformer(modules=layers, device="cpu")
    args = Arguments(
        folder,
        max_steps=4,
        per_device_train_batch_size=2,
        learning_rate=1e-3,
        learning_rate_mapping={r"embedding\.weight": 0.05},
        weight_decay=0.1,
        save_strategy="no",
        use_cpu=True,
        report_to=[],
        disable_tqdm=True,
    )
    data = datasets.Dataset.from_dict({"a": WORDS, "b": WORDS[::-1], "label": [0, 1, 1, 0]})
    own = lp.hf.optimizer(args, moment_dtype="fp16") if as_argument else None
    loss = losses.SoftmaxLoss(model, 8, 2)
    return Trainer(model, args, data, loss=loss, optimizer_cls_and_kwargs=own)


@pytest.mark.parametrize("as_argument", [False, True])
def test_the_mapped_rates_and_the_classifier_of_the_loss_train_as_with_torch(tmp_path, as_argument):
    stock = trainer(tmp_path)
    start = weights(stock.create_optimizer())
    stock.train()
    ours = trainer(tmp_path, as_argument)
    if not as_argument:
        lp.hf.enable(ours, moment_dtype="fp16")
    before = ours.loss.classifier.weight.detach().clone()
    ours.train()
    opt = ours.optimizer.optimizer
    assert type(opt) is lp.AdamW
    assert {group["initial_lr"] for group in opt.param_groups} == {1e-3, 0.05}
    assert not torch.equal(ours.loss.classifier.weight, before)
    assert error(weights(opt) - start, weights(stock.optimizer) - start) < 2e-3
