"""Live controls. The function behind one first runs in its cell, so a headless run tests it too."""

from collections.abc import Callable
from typing import Any

import ipywidgets as widgets
from IPython.display import HTML, display
from matplotlib.figure import Figure

from workbench.errors import WorkbenchError
from workbench.lab import guard, views
from workbench.lab.drawing import style
from workbench.lab.markup import render
from workbench.measure.machine import describe_machine, machine_text

LIVE_DPI = 100
WIDGET = "application/vnd.jupyter.widget-view+json"
NOT_LIVE = "Run the cells to use this control."
_shown: dict[str, list[Any]] = {}  # a panel's widgets, by its function's name


def _look() -> dict[str, Any]:
    return {"style": {"description_width": "11em"}, "layout": {"width": "38em", "max_width": "96%"}}


def slider(label: str, values: Any, value: Any = None) -> Any:
    """A slider over the given values. It answers when it is let go."""
    values = list(values)
    start = values[0] if value is None else value
    return widgets.SelectionSlider(options=values, value=start, description=label, continuous_update=False, **_look())


def choice(label: str, values: Any, value: Any = None) -> Any:
    values = list(values)
    return widgets.Dropdown(options=values, value=values[0] if value is None else value, description=label, **_look())


def text(label: str, value: str) -> Any:
    return widgets.Textarea(value, description=label, rows=3, **_look())


class View:
    """A place that shows a figure, some HTML or plain text, and a line of status above it."""

    def __init__(self) -> None:
        self.status = widgets.HTML()
        self.html = widgets.HTML()
        self.image = widgets.Image(layout={"width": f"{style.SHOWN_WIDTH}px", "max_width": "100%", "display": "none"})
        self.widgets = [self.status, self.image, self.html]
        self.say()

    def show(self, content: Figure | HTML | str) -> None:
        if isinstance(content, Figure):
            style.caption(content, machine_text(describe_machine()))
            self.image.value = style.render(content, dpi=LIVE_DPI)
            self.html.value = ""
        else:
            self.html.value = (views.notice(content) if isinstance(content, str) else content).data
        self.image.layout.display = None if isinstance(content, Figure) else "none"

    def say(self, status: str = "") -> None:
        self.status.value = render("status", text=status).data

    def clear(self) -> None:
        self.html.value = ""
        self.image.layout.display = "none"

    def attempt(self, work: Callable[[], None]) -> None:
        """Run a callback. Jupyter would hide its error in the log console, so it is shown here."""
        self.say("Working…")
        try:
            work()
        except KeyboardInterrupt:
            self.say("Interrupted.")
        except Exception as error:
            guard.note(error)
            message = str(error) if isinstance(error, WorkbenchError) else f"{type(error).__name__}: {error}"
            self.status.value = views.notice(message, "wrong").data
        else:
            self.say()


def _close(widget: Any) -> None:
    for part in (*getattr(widget, "children", ()), getattr(widget, "layout", None), getattr(widget, "style", None)):
        if part is not None:
            _close(part)
    widget.close()


class _Panel(widgets.VBox):
    def __repr__(self) -> str:
        """What a viewer without widgets shows."""
        return NOT_LIVE


def present(name: str, parts: list[Any]) -> None:
    """Display widgets, and free those of the last run of the same cell: ipywidgets keeps every one alive."""
    for widget in _shown.pop(name, []):
        _close(widget)
    _shown[name] = [_Panel(parts)]
    display(*_shown[name])


def live(draw: Callable[..., Figure | HTML | str], button: str = "", **controls: Any) -> None:
    """Show `draw(**values of the controls)`, anew at each change. Slow work gets a `button` and waits for it."""
    view = View()
    parts = list(controls.values())

    def update() -> None:
        try:
            view.show(draw(**{name: control.value for name, control in controls.items()}))
        except BaseException:
            view.clear()  # it is of other settings
            raise

    if button:
        parts.append(widgets.Button(description=button, button_style="primary", layout={"width": "14em"}))
        parts[-1].on_click(lambda _: view.attempt(update))
        for control in controls.values():
            control.observe(lambda _: view.say(f"Changed: press {button}."), "value")
    else:
        for control in parts:
            control.observe(lambda _: view.attempt(update), "value")
    update()
    present(draw.__name__, [*parts, *view.widgets])


def buttons(draw: Callable[[], Figure | HTML | str], actions: dict[str, Callable[[], object]], **controls: Any) -> None:
    """A button for each action, which gets the controls' values. After each, `draw()` is shown anew."""
    view = View()
    row = []

    def act(action: Callable[..., object]) -> None:
        try:
            action(**{name: control.value for name, control in controls.items()})
        finally:
            view.show(draw())

    for label, action in actions.items():
        row.append(widgets.Button(description=label, layout={"width": "auto"}))
        row[-1].on_click(lambda _, action=action: view.attempt(lambda: act(action)))
        if guard.headless():  # nobody will click, and a broken button should fail the run
            act(action)
    view.show(draw())
    present(draw.__name__, [*controls.values(), widgets.HBox(row, layout={"flex_flow": "row wrap"}), *view.widgets])
