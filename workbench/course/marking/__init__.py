"""`workbench check`: run handed-in notebooks, and give each exercise a mark. Start reading at `hand_ins.py`."""
