"""The part of marking that runs inside a hand-in's kernel. It writes verdicts and errors to a journal.

The journal is a file with one JSON object a line, so what was written before a crash is not lost.
"""

import json
import os
import random
import sys
from pathlib import Path
from typing import Any

import numpy as np
from IPython import get_ipython

from workbench.course import exercises
from workbench.course.exercises.judge import Exercise, raised, verdict
from workbench.course.exercises.own import RightNumber
from workbench.lab.notebook_state import forget_notebook

NEEDS_KEY = "It is no exercise of the course. Name the teacher's notebook, with its checker, with --key."


class Recorder:
    """Takes over the judging for `check`, and writes each verdict to the journal.

    It uses only the course's checkers and the key's. A checker that the hand-in adds itself is ignored.
    """

    def __init__(self, journal: str, home: str) -> None:
        self._journal = journal
        self._shell: Any = get_ipython()
        self._from_key: dict[str, Exercise] = {}
        self._is_in_key = False
        os.environ.update(HOME=home, USERPROFILE=home)  # `~/my_engine` must not be the same folder for all students
        exercises.judge_answer = self._judge
        self._shell.events.register("post_run_cell", self._note_error)

    def _write(self, **entry: str) -> None:
        with open(self._journal, "a", encoding="utf-8") as journal:
            journal.write(json.dumps(entry) + "\n")

    def _note_error(self, result: Any) -> None:
        if result is not None and not result.success:
            error = result.error_before_exec or result.error_in_exec
            if isinstance(error, SyntaxError):
                text = f"has a syntax error: {error.msg} (at `{(error.text or '').strip():.200}`)"
            else:
                text = f"raised {raised(error)}"
            self._write(kind=type(error).__name__, error=text)

    def _judge(self, name: str, answer: Any) -> tuple[str, str]:
        if self._is_in_key:
            return "not run", ""
        checker = exercises.EXERCISES.get(name) or self._from_key.get(name)
        try:
            status, message = verdict(checker, answer) if checker else ("not run", NEEDS_KEY)
        except KeyboardInterrupt:  # the time is up for this exercise, but the cell may check another
            status = "interrupted"
            message = ""
        self._write(exercise=name, status=status, message=message)
        return ("failed" if status == "interrupted" else status), message

    def _new_namespace(self) -> None:
        forget_notebook()
        self._shell.init_create_namespaces()
        self._shell.init_sys_modules()
        self._shell.history_manager.reset(new_session=False)
        self._shell.init_user_ns()

    def begin_key(self, folder: str) -> None:
        """The cells that follow are the key's. They run in `folder`, a copy of the key's own."""
        self._is_in_key = True
        self._before_key = (os.getcwd(), list(sys.path), random.getstate(), np.random.get_state())
        self._key_folder = Path(folder)
        os.chdir(folder)

    def end_key(self) -> None:
        """Keep the key's checkers. The hand-in sees none of the key's variables, modules or random seeds."""
        self._is_in_key = False
        self._from_key |= exercises.ADDED
        exercises.ADDED.clear()
        for name, checker in self._from_key.items():
            self._write(added=name, checker="number" if isinstance(checker, RightNumber) else "function")
        folder, sys.path[:], python_state, numpy_state = self._before_key
        os.chdir(folder)
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        for name, module in list(sys.modules.items()):
            file = getattr(module, "__dict__", {}).get("__file__")
            if isinstance(file, str) and Path(file).is_relative_to(self._key_folder):
                del sys.modules[name]
        self._new_namespace()


recorder: Recorder


def start(journal: str, home: str) -> None:
    global recorder
    recorder = Recorder(journal, home)
