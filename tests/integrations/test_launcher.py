"""`lowprec-optim run`."""

import json
import os
import re
import socket
import subprocess
import sys
import textwrap

import pytest

from lowprec_optim import cli

from ..helpers import ROOT

RUN = ["-m", "lowprec_optim", "run"]


def launch(folder, code, *command, **variables):
    (folder / "scripts").mkdir(exist_ok=True)
    (folder / "scripts" / "train.py").write_text(textwrap.dedent(code))
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    return subprocess.run(
        [sys.executable, *command],
        cwd=folder,
        env={**os.environ, "PYTHONPATH": path, "LOWPREC_BACKEND": "torch", **variables},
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
    names = ["Adagrad", "Adam", "AdamW", "Muon", "RMSprop", "SGD"]
    assert json.loads(result.stdout) == ["__main__", argv, "scripts", names, "torch.bfloat16"]
    (line,) = result.stderr.splitlines()
    assert "replaced torch.optim.AdamW: moments in bf16, " in line


def test_classes_are_replaced_after_torch_compile_has_run(tmp_path):
    code = """
        import torch
        p = torch.ones(3, 3, requires_grad=True)
        torch.compile(torch.sum, backend="eager")(p).backward()
        for name in ("Adam", "AdamW", "Muon", "RMSprop", "SGD"):
            opt = getattr(torch.optim, name)([p], **({"momentum": 0.9} if name == "SGD" else {}))
            opt.step()
            values = opt.state_dict()["state"][0].values()
            assert torch.float16 in [getattr(value, "dtype", None) for value in values], name
    """
    result = launch(tmp_path, code, *RUN, "--moment-dtype", "fp16", "scripts/train.py")
    assert result.returncode == 0 and "not replaced" not in result.stderr, result.stderr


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
    assert result.stderr.count("No optimizer was replaced") == 1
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


def test_a_module_gets_every_option_and_only_the_listed_classes(tmp_path):
    code = """
        import sys, torch
        p = torch.ones(64, 128, dtype=torch.bfloat16, requires_grad=True)
        p.sum().backward()
        torch.optim.SGD([p])
        for opt in (torch.optim.Adam([p]), torch.optim.AdamW([p])):
            opt.step()
        print(__name__, __package__, *sys.argv[1:], *opt.active_backends.values())
        print(opt.state[p]["moment2"].dtype, opt.state[p]["weight_low"].dtype)
        print(sum(tensor.nbytes for tensor in opt.state_dict()["state"][0].values()) // 100)
        p.sum().backward()
        print(type(p.grad).__name__)
    """
    options = "--moment-dtype fp16 --second-moment linear --extra-weight-bits 8 --backend torch"
    options += " --grad-dtype int8"
    command = [*RUN, *options.split(), "--replace", "adamw,SGD", "-m", "scripts.train", "-m"]
    result = launch(tmp_path, code, *command, LOWPREC_BACKEND="numba")
    expected = "__main__ scripts -m torch torch.float16 torch.int8 409 PackedGrad"
    assert result.stdout.split() == expected.split(), result.stderr
    assert result.stderr.replace("lowprec-optim: ", "").splitlines() == [
        "replaced torch.optim.AdamW: moments in fp16, 41 kB of state for 8,192 parameters "
        "(5.00 bytes each)",
        "the script made a torch.optim.SGD, and never stepped it",
        "not replaced: torch.optim.Adam",
    ]


def test_accelerate_launch_passes_the_options_to_its_child(tmp_path):
    code = """
        import torch
        p = torch.ones(3, requires_grad=True)
        p.sum().backward()
        opts = [torch.optim.Adam([p]) for _ in range(10)]
        for opt in opts:
            opt.step()
        print(opt.state[p]["moment2_root"].dtype)
    """
    options = ["--moment-dtype", "bf16", "--second-moment", "root"]
    command = [*RUN, *options, "accelerate", "launch", "--cpu", "scripts/train.py"]
    result = launch(tmp_path, code, *command, HF_HOME=str(tmp_path))
    assert (result.returncode, result.stdout) == (0, "torch.bfloat16\n"), result.stderr
    assert result.stderr.count("replaced torch.optim.Adam:") == 8
    assert "10 optimizers in all" in result.stderr
    assert "No optimizer" not in result.stderr


def test_a_program_on_the_path_is_audited_and_no_optimizer_breaks_that(tmp_path):
    code = """
        import torch
        class Hidden(torch.optim.Optimizer):
            def __init__(self, params):
                super().__init__(params, torch.optim.Adam(params).defaults)
            def step(self):
                self.state[self.param_groups[0]["params"][0]]["secret"] = 1
        p = torch.ones(64, 128, requires_grad=True)
        opts = [c([p]) for c in (torch.optim.AdamW, torch.optim.RMSprop, torch.optim.SGD, Hidden)]
        for _ in range(5):
            p.grad = torch.randn(64, 128)
            for opt in opts:
                opt.step()
        sparse = torch.optim.SGD([p], momentum=0.9)
        p.grad = p.grad.to_sparse()
        sparse.step(), sparse.step()
        fallen = torch.optim.SGD([q := torch.ones(9)], momentum=0.9)
        q.grad, fallen.param_groups[0]["differentiable"] = torch.ones(9), True
        fallen.step(), fallen.step()
        del opts, opt
    """
    (folder := tmp_path / "bin").mkdir()
    (folder / "fit").write_text("#!/usr/bin/env python3" + textwrap.dedent(code))
    (folder / "fit").chmod(0o755)
    command = [*RUN, "--audit", "--replace", "AdamW,SGD", "fit"]
    result = launch(tmp_path, "", *command, PATH=str(folder), TMPDIR=str(folder))
    assert (result.returncode, list(folder.glob("lowprec*"))) == (0, []), result.stderr
    audits = re.findall(r"Over (\d) steps? of (\w+)", result.stdout)
    assert audits == [("5", "AdamW"), ("4", "RMSprop"), ("2", "SGD"), ("1", "SGD")]
    assert re.findall(r"(\w+) is not audited", result.stderr) == ["SGD", "Hidden"]


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        ([], "required: SCRIPT"),
        (["absent.py"], "'absent.py' is not a file"),
        (["sh"], "Name a Python program"),
        (["-m", "absent.train"], "'absent.train' is not a module"),
        (["--moment-dtype", "fp8", "train.py"], "'fp8'"),
        (["--backend", "cuda", "train.py"], "'cuda'"),
        (["--extra-weight-bits", "4", "train.py"], "0, 8, 16"),
        (["--replace", "AdamW,LBFGS", "train.py"], "Cannot replace 'LBFGS'"),
    ],
)
def test_bad_usage(capsys, argv, message):
    with pytest.raises(SystemExit) as caught:
        cli.main(["run", *argv])
    assert caught.value.code == 2
    assert message in capsys.readouterr().err
