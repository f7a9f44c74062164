"""Run lessons headlessly or in JupyterLab, and report on them."""
