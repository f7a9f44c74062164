"""How errors, notices and warnings look in a notebook."""

import nbformat
import pytest

from workbench.files import announce
from workbench.run.execute import execute

CELLS = [
    "import workbench as wb\nfrom workbench.files import announce\nannounce('Fetching.')\nprint('a result')",
    "engine = wb.Engine(wb.load('synth:tiny'), 'reference', context=20_000)",
    "import warnings\nwarnings.warn('the reader warns')",
    "wb.Cells(-1)",
]


def test_on_the_command_line_a_notice_goes_to_stderr(capsys):
    announce("Fetching.")
    assert capsys.readouterr() == ("", "Fetching.\n")


@pytest.mark.slow
def test_a_notebook_shows_notices_as_plain_output_and_an_error_as_its_message(tmp_path, capsys):
    nbformat.write(nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, CELLS))), tmp_path / "n.ipynb")
    run = execute(tmp_path / "n.ipynb", {}, 120)
    notice, warning, foreign, (error,) = (cell.outputs for cell in run.notebook.cells if cell.cell_type == "code")
    assert [(output.name, output.text) for output in notice] == [("stdout", "note: Fetching.\na result\n")]
    assert [output.name for output in warning] == ["stdout"] and "warning: " in warning[0].text
    assert [output.name for output in foreign] == ["stderr"]
    assert error.traceback == [f"WorkbenchError: {error.evalue}"] and error.evalue in run.failure

    terminal = capsys.readouterr().err
    assert "Fetching." in terminal and warning[0].text in terminal and "a result" not in terminal
