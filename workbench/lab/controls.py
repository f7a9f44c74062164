"""Live controls. The function behind one first runs in its cell, so a headless run tests it too."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import ipywidgets as widgets
import psutil
from IPython import get_ipython
from IPython.display import HTML, display
from matplotlib.figure import Figure

from workbench.errors import WorkbenchError, instance_of
from workbench.lab import guard, views
from workbench.lab.cell_code import running_cell_id
from workbench.lab.drawing import style
from workbench.lab.markup import render
from workbench.measure.machine import describe_machine, machine_text

LIVE_DPI = 100
WIDGET = "application/vnd.jupyter.widget-view+json"
NOT_LIVE = "Run the cells to use this control."
OWNER = "workbench_control"  # in the metadata of a control's output: the kernel's process. See run/saved_controls.py.
SNAPSHOT = "workbench_snapshot"  # in the same metadata, after a headless run: what the site shows for the control
_shown: dict[str, tuple[object, list[Any]]] = {}  # by cell: its latest execution, and the panels that it showed


def _look() -> dict[str, Any]:
    return {"style": {"description_width": "11em"}, "layout": {"width": "38em", "max_width": "96%"}}


def _options(label: str, values: Any, value: Any) -> dict[str, Any]:
    instance_of("A control's label", label, str, "text")
    options = list(values) if isinstance(values, Iterable) and not isinstance(values, str) else []
    if not options:
        raise WorkbenchError(f"The control {label!r} needs a list of at least one value, not {values!r:.60}.")
    if value is not None and value not in options:
        raise WorkbenchError(f"The control {label!r} cannot start at {value!r:.60}, which is not among its values.")
    return {"options": options, "value": options[0] if value is None else value, "description": label, **_look()}


def slider(label: str, values: Any, value: Any = None) -> Any:
    """A slider over the given values. It answers when it is let go."""
    return widgets.SelectionSlider(**_options(label, values, value), continuous_update=False)


def choice(label: str, values: Any, value: Any = None) -> Any:
    return widgets.Dropdown(**_options(label, values, value))


def text(label: str, value: str) -> Any:
    instance_of("A control's label", label, str, "text")
    return widgets.Textarea(
        instance_of("The control's value", value, str, "text"), description=label, rows=3, **_look()
    )


class View:
    """A place that shows a figure, some HTML or plain text, and a line of status above it."""

    def __init__(self) -> None:
        self.status = widgets.HTML()
        self.html = widgets.HTML()
        self.image = widgets.Image(layout={"width": f"{style.SHOWN_WIDTH}px", "max_width": "100%", "display": "none"})
        self.widgets = [self.status, self.image, self.html]
        self.content: Figure | HTML | str = ""
        self.say()

    def show(self, content: Figure | HTML | str) -> None:
        if isinstance(content, Figure):
            style.caption(content, machine_text(describe_machine()))
            self.image.value = style.render(content, dpi=LIVE_DPI)
            self.html.value = ""
        elif isinstance(content, str | HTML):
            self.html.value = (views.notice(content) if isinstance(content, str) else content).data
        else:
            raise WorkbenchError(
                f"A control's function must return a figure, a view or text, not {content!r:.60}. "
                "For axes, return axes.figure."
            )
        self.image.layout.display = None if isinstance(content, Figure) else "none"
        self.content = content

    def as_output(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """Return what is shown now, as the (data, metadata) of an output that needs no kernel."""
        if isinstance(self.content, Figure):
            return style.image_output(style.output_images(self.content), style.title_of(self.content))
        return {"text/html": self.html.value}, {}

    def say(self, status: str = "") -> None:
        self.status.value = render("status", text=status).data

    def clear(self) -> None:
        self.html.value = ""
        self.image.layout.display = "none"

    def attempt(self, work: Callable[[], None]) -> None:
        """Run a callback. Jupyter would hide its error in the log console, so it is shown here."""
        if self.status.comm is None:  # its cell has run again, with a control that was made in another cell
            return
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


def _with_parts(widget: Any) -> Iterator[Any]:
    for part in (*getattr(widget, "children", ()), getattr(widget, "layout", None), getattr(widget, "style", None)):
        if part is not None:
            yield from _with_parts(part)
    yield widget


class _Panel(widgets.VBox):
    def __repr__(self) -> str:
        """What a viewer without widgets shows."""
        return NOT_LIVE


def _snapshot(panel: _Panel, view: View) -> dict[str, Any]:
    """Return the panel's labels and values, and what its view shows."""
    settings = []
    for widget in _with_parts(panel):
        if isinstance(widget, widgets.Button):
            settings.append({"kind": "button", "label": widget.description})
        elif isinstance(widget, widgets.SelectionSlider):
            fraction = widget.index / max(1, len(widget.options) - 1)
            settings.append({"kind": "slider", "label": widget.description, "value": widget.label, "at": fraction})
        elif getattr(widget, "description", ""):
            settings.append({"kind": "field", "label": widget.description, "value": str(widget.value)})
    data, metadata = view.as_output()
    return {"settings": settings, "data": data, "metadata": metadata}


def present(name: str, parts: list[Any], view: View) -> None:
    """Display widgets above their view, and free those of the same cell's last run: ipywidgets keeps every one alive.

    `name` stands for the cell where the front end does not say which one is running.
    """
    shell = get_ipython()
    cell = running_cell_id(shell) or name
    execution = shell.execution_count if shell else object()
    panel = _Panel([*parts, *view.widgets])
    earlier_execution, panels = _shown.pop(cell, (execution, []))
    if earlier_execution != execution:
        in_use = [panel, *(other for _, others in _shown.values() for other in others)]
        for widget in set().union(*map(_with_parts, panels)).difference(*map(_with_parts, in_use)):
            widget.close()
        panels = []
    _shown[cell] = (execution, [*panels, panel])
    kernel = psutil.Process()
    metadata = {OWNER: {"pid": kernel.pid, "started": kernel.create_time()}}
    display(panel, metadata=metadata | {SNAPSHOT: _snapshot(panel, view)} if guard.headless() else metadata)


def _check(functions: Iterable[Any], controls: Mapping[str, Any]) -> None:
    for function in functions:
        if not callable(function):
            raise WorkbenchError(f"A control needs a function, not {function!r:.60}. Pass it without calling it.")
    for name, control in controls.items():
        if not (isinstance(control, widgets.Widget) and hasattr(control, "value")):
            raise WorkbenchError(f"{name} must be a control, such as lab.controls.slider(…), not {control!r:.60}.")


def _name_of(function: Any) -> str:
    return getattr(getattr(function, "func", function), "__name__", "")  # a `partial` has none of its own


def live(draw: Callable[..., Figure | HTML | str], button: str = "", **controls: Any) -> None:
    """Show `draw(**values of the controls)`, anew at each change. Slow work gets a `button` and waits for it."""
    _check([draw], controls)
    instance_of("button", button, str, "text")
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
    present(_name_of(draw), parts, view)


def buttons(draw: Callable[[], Figure | HTML | str], actions: dict[str, Callable[[], object]], **controls: Any) -> None:
    """A button for each action, which gets the controls' values. After each, `draw()` is shown anew."""
    _check([draw, *instance_of("actions", actions, dict, '{"label": function, ...}').values()], controls)
    view = View()
    row = []

    def act(action: Callable[..., object]) -> None:
        try:
            action(**{name: control.value for name, control in controls.items()})
        finally:
            view.show(draw())

    for label, action in actions.items():
        row.append(widgets.Button(description=str(label), layout={"width": "auto"}))
        row[-1].on_click(lambda _, action=action: view.attempt(lambda: act(action)))
        if guard.headless():  # nobody will click, and a broken button should fail the run
            act(action)
    view.show(draw())
    present(_name_of(draw), [*controls.values(), widgets.HBox(row, layout={"flex_flow": "row wrap"})], view)
