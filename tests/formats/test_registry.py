"""A new format needs nothing outside `formats`."""

import subprocess
import sys

from ..helpers import ROOT


def test_a_codec_that_keeps_two_moments_in_one_tensor_works_everywhere(tmp_path):
    """It has a process of its own, since it changes the registry."""
    command = [sys.executable, "-m", "tests.formats.shared_codec", tmp_path]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
