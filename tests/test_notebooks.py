import pytest

from .helpers import ROOT

nbclient = pytest.importorskip("nbclient")
nbformat = pytest.importorskip("nbformat")


def shown(notebook):
    """For each code cell, the kinds of output that it has."""
    return [
        {kind for output in cell.outputs for kind in output.get("data", ["text/plain"])}
        for cell in notebook.cells
        if cell.cell_type == "code"
    ]


@pytest.mark.parametrize("name", sorted(path.stem for path in ROOT.glob("notebooks/*.ipynb")))
def test_a_notebook_runs_and_is_committed_with_its_outputs(name, tmp_path, monkeypatch):
    """The notebooks assert what they claim."""
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.delenv("MPLBACKEND", raising=False)
    notebook = nbformat.read(ROOT / "notebooks" / f"{name}.ipynb", as_version=4)
    committed = shown(notebook)
    nbclient.NotebookClient(notebook, timeout=600).execute(cwd=str(tmp_path))
    for old, new in zip(committed, shown(notebook), strict=True):
        assert old <= new
        assert new - old <= {"text/plain"}  # Such as a warning that only this machine gives.
    assert not list(tmp_path.iterdir())
