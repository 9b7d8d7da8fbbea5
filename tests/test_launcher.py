"""`lowprec-optim run`."""

import json
import os
import socket
import subprocess
import sys
import textwrap

import pytest

from lowprec_optim import cli

from .helpers import ROOT

RUN = ["-m", "lowprec_optim", "run"]


def launch(folder, code, *command, **variables):
    (folder / "scripts").mkdir(exist_ok=True)
    (folder / "scripts" / "train.py").write_text(textwrap.dedent(code))
    return subprocess.run(
        [sys.executable, *command],
        cwd=folder,
        env={**os.environ, "PYTHONPATH": str(ROOT), "LOWPREC_BACKEND": "torch", **variables},
        capture_output=True,
        text=True,
        timeout=300,
    )


def test_a_script_gets_our_classes_its_arguments_and_its_exit_code(tmp_path):
    code = """
        import json, os, sys, torch
        from torch.optim.adamw import AdamW
        p = torch.ones(3, requires_grad=True)
        opt = AdamW([p], fused=True)
        p.sum().backward()
        opt.step()
        homes = {n: getattr(getattr(torch.optim, n), "__module__", "") for n in dir(torch.optim)}
        names = [n for n, home in homes.items() if home.startswith("lowprec_optim")]
        dtype = str(opt.state[p]["moment1"].dtype)
        print(json.dumps([__name__, sys.argv, os.path.basename(sys.path[0]), names, dtype]))
        sys.exit(7)
    """
    argv = [str(tmp_path / "scripts" / "train.py"), "--moment-dtype", "x", "--", "-h"]
    result = launch(tmp_path, code, *RUN, "--moment-dtype", "BF16", *argv)
    assert result.returncode == 7, result.stderr
    names = ["Adam", "AdamW", "Muon", "RMSprop", "SGD"]
    assert json.loads(result.stdout) == ["__main__", argv, "scripts", names, "torch.bfloat16"]
    (line,) = result.stderr.splitlines()
    assert all(word in line for word in [*names, "bf16"])


def test_child_interpreters_get_our_classes_and_an_error_keeps_its_traceback(tmp_path):
    code = """
        import subprocess, sys
        show = "import torch; print(torch.optim.AdamW.__module__.split('.')[0])"
        probe = "import importlib.util; importlib.util.find_spec('torch')"
        for first in (probe, "import lowprec_optim"):
            subprocess.run([sys.executable, "-c", f"{first}; {show}"], check=True)
        idle = "import sys; print('torch' in sys.modules, sys.customized)"
        subprocess.run([sys.executable, "-c", idle], check=True)
        raise ValueError("from the script")
    """
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "sitecustomize.py").write_text("import sys; sys.customized = 'kept'")
    path = os.pathsep.join([str(ROOT), str(tmp_path / "site")])
    result = launch(tmp_path, code, *RUN, "scripts/train.py", PYTHONPATH=path)
    assert result.stdout.split() == ["lowprec_optim"] * 2 + ["False", "kept"], result.stderr
    assert result.returncode == 1
    assert result.stderr.count("replaced") == 1
    assert 'train.py", line' in result.stderr
    assert result.stderr.endswith("ValueError: from the script\n")


def test_under_torchrun_every_rank_is_replaced_and_one_says_so(tmp_path):
    code = """
        import pathlib, torch, torch.distributed as dist
        dist.init_process_group("gloo")
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(3, 2))
        opt = torch.optim.AdamW(model.parameters())
        model(torch.ones(3)).sum().backward()
        opt.step()
        dtype = opt.state[model.module.bias]["moment2_root"].dtype
        pathlib.Path(f"rank{dist.get_rank()}").write_text(str(dtype))
        dist.barrier()
        del model
        dist.destroy_process_group()
    """
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    torchrun += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    command = [*torchrun, *RUN, "--moment-dtype", "fp16", "scripts/train.py"]
    result = launch(tmp_path, code, *command, GLOO_SOCKET_IFNAME=loopback)
    assert result.returncode == 0, result.stderr
    assert [(tmp_path / f"rank{rank}").read_text() for rank in (0, 1)] == ["torch.float16"] * 2
    assert result.stderr.count("lowprec-optim: replaced") == 1


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        ([], "required: SCRIPT"),
        (["absent.py"], "'absent.py' is not a file"),
        (["--moment-dtype", "fp8", "train.py"], "'fp8'"),
    ],
)
def test_bad_usage(capsys, argv, message):
    with pytest.raises(SystemExit) as caught:
        cli.main(["run", *argv])
    assert caught.value.code == 2
    assert message in capsys.readouterr().err
