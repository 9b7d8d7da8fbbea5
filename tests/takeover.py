"""What taking over another library's run has to give, for recorded and for live runs."""

import torch

import lowprec_optim as lp

from .helpers import error, flat, moments, randn, train, weights

SHAPES = [(33, 130), (5,)]


def successor(cls, record, **options):
    return cls([t.requires_grad_() for t in randn([w.shape for w in record["weights"]])], **options)


def assert_continues(cls, record):
    """In fp32 the moments are the library's own, and so is the next update."""
    opt = successor(cls, record, moment_dtype="fp32")
    opt.load_state_dict(record["optimizer"])
    found = [moments(opt, index) for index in range(len(record["moments"]))]
    torch.testing.assert_close(found, record["moments"], rtol=0, atol=0)
    before = weights(opt)
    assert error(weights(train(opt, 1, first=4)) - before, flat(record["weights"]) - before) < 1e-4


def assert_stays_small(cls, record, moment_dtype="int8"):
    opt = successor(cls, record)
    opt.load_state_dict(record["optimizer"])
    assert lp.inspect(opt).to_records()[0]["dtype"] == moment_dtype
    for key, moment in moments(opt).items():
        assert error(moment, record["moments"][0][key]) < {"int8": 0.02, "int4": 0.15}[moment_dtype]


def assert_file_opens(cls, record, folder):
    torch.save(record["optimizer"], folder / "optimizer.pt")
    peaks = [float(m.abs().max()) for each in record["moments"] for m in each.values()]
    torch.testing.assert_close([row["absmax"] for row in lp.inspect(folder).to_records()], peaks)
    lp.convert(folder, folder / "ours", "int8")
    direct, converted = (successor(cls, record, moment_dtype="int8") for _ in "ab")
    direct.load_state_dict(record["optimizer"])
    lp.load(converted, folder / "ours")
    assert torch.equal(weights(train(direct, 2)), weights(train(converted, 2)))
