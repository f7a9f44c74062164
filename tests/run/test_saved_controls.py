"""A saved control comes back only while its kernel runs. test_browser.py tries that in JupyterLab."""

import asyncio

import nbformat
import psutil
import pytest

from workbench.lab.controls import NOT_LIVE, OWNER, WIDGET
from workbench.run.saved_controls import Contents

US = {"pid": psutil.Process().pid, "started": psutil.Process().create_time()}


@pytest.mark.parametrize(
    ("owner", "is_live"), [(US, True), (US | {"started": 1.0}, False), (US | {"pid": "x"}, False), ({}, False)]
)
def test_the_file_has_text_and_opening_it_revives_a_control_of_a_running_kernel(tmp_path, owner, is_live):
    view = {"model_id": "abc", "version_major": 2, "version_minor": 0}
    output = nbformat.v4.new_output("display_data", {WIDGET: view, "text/plain": NOT_LIVE}, metadata={OWNER: owner})
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(outputs=[output])])
    contents = Contents(root_dir=str(tmp_path), notary=nbformat.sign.NotebookNotary(db_file=":memory:", secret=b"s"))
    asyncio.run(contents.save({"type": "notebook", "content": notebook}, "n.ipynb"))
    assert nbformat.read(tmp_path / "n.ipynb", 4).cells[0].outputs[0].data == {"text/plain": NOT_LIVE}
    opened = asyncio.run(contents.get("n.ipynb"))["content"].cells[0].outputs[0]
    assert opened.data.get(WIDGET) == (view if is_live else None)
