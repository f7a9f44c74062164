"""What `load` does: make the workload and the server, try rates, and report."""

import math
import statistics
import warnings
from argparse import Namespace
from collections.abc import Sequence
from functools import partial
from typing import Any

from workbench.cache.cells import MAX_SEQS
from workbench.cli.estimate import chosen_device, deployment
from workbench.cli.load_finding import rate_text, rates_finding, search_finding
from workbench.cli.options import print_table
from workbench.cost.calibration import DEFAULT_SECONDS as CALIBRATION_SECONDS
from workbench.cost.calibration import calibrate
from workbench.cost.deployments import fewest_devices
from workbench.cost.devices import find_device
from workbench.cost.estimate import estimate
from workbench.cost.estimate_report import LLAMA_CPP, SEQUENCES_DOUBT
from workbench.cost.server_fit import calibrate_server
from workbench.cost.simulator import checked_cells, max_sequences, simulate
from workbench.cost.step_model import StepModel
from workbench.engine.engine import Engine
from workbench.engine.model_runner import LongContextWarning
from workbench.errors import WorkbenchError, real_number, whole_number
from workbench.files import announce
from workbench.lab.drawing.serving_charts import load_curves
from workbench.lab.drawing.style import number
from workbench.lab.experiment import Experiment
from workbench.measure.serving_rows import load_rows, serve
from workbench.model.formats import DEFAULT_KV_TYPE
from workbench.outputs import check_inputs_are_safe, locked_file
from workbench.sources.loader import load
from workbench.traffic.capacity import DEFAULT_SECONDS, LONG_RUN, Capacity, Server, sweep_rates
from workbench.traffic.driver import Report, Targets, check_workload, exact, percent
from workbench.traffic.http_findings import http_warnings
from workbench.traffic.remote import Remote, connect
from workbench.traffic.steady_state import FEWEST_TO_BE_SURE, judge
from workbench.traffic.trace_files import read_trace
from workbench.traffic.workloads import Workload

RANDOM_FLAGS = ("prompt_tokens", "answer_tokens", "burstiness", "prefix_tokens", "prefixes", "seed")
TRACE_FLAGS = ("time_unit", "block_tokens")
REAL_REQUESTS = FEWEST_TO_BE_SURE  # at rates that the user names
WHOLE_TRACE = 1_000_000  # the most requests that a simulation plays unless it is asked for more
# The flags that set up an engine or a simulation, with their defaults. With --simulate, a server takes the second kind.
ENGINE_FLAGS = {"type": None, "kv_type": None, "backend": "numba", "device": "auto", "threads": None}
SCHEDULER_FLAGS = {"context": None, "policy": "chunked", "budget": None, "preempt": False, "share_prefixes": False}
USUAL_REQUESTS_AT_ONCE = 16
COLUMNS = ("TTFT, median", "TTFT, p90", "TPOT, median", "TPOT, p90", "throughput", "goodput")


def _given(arguments: Namespace, names: Sequence[str]) -> dict[str, Any]:
    return {name: value for name in names if (value := getattr(arguments, name)) is not None}


def _request_count(arguments: Namespace, simulated: bool, searched: bool) -> int:
    if arguments.requests is not None:
        asked = whole_number("--requests", arguments.requests, 2)
        if simulated and searched and asked < LONG_RUN:
            announce(f"A rate must hold for a long run, so the search goes on from {asked:,} to {LONG_RUN:,} requests.")
            return LONG_RUN
        return asked
    if searched:
        return LONG_RUN
    return REAL_REQUESTS if not simulated else WHOLE_TRACE if arguments.trace else LONG_RUN


def _workload(arguments: Namespace, count: int) -> Workload:
    for_random = _given(arguments, RANDOM_FLAGS)
    for_trace = _given(arguments, TRACE_FLAGS)
    if "prefixes" in for_random and not for_random.get("prefix_tokens"):
        raise WorkbenchError("--prefixes needs --prefix-tokens, their length.")
    if arguments.trace is None:
        if arguments.time_scale is not None:
            raise WorkbenchError("--time-scale is for a --trace. Give random requests --rates.")
        if for_trace:
            raise WorkbenchError(f"--{min(for_trace).replace('_', '-')} is for a --trace. Leave it out.")
        workload = Workload.random(count, **for_random)
    elif for_random:
        raise WorkbenchError(f"--{min(for_random).replace('_', '-')} is for random requests. Leave it out, or --trace.")
    else:
        workload = read_trace(arguments.trace, count + 1, **for_trace)
        if len(workload) > count:
            announce(f"Taking the trace's first {count:,} requests. --requests sets that.")
            workload = workload.first(count)
    workload = workload.scaled(length=arguments.length_scale)
    return workload if arguments.max_tokens is None else workload.asking(arguments.max_tokens)


def _targets(arguments: Namespace) -> Targets:
    share = real_number("--share", arguments.share, 1, 100) / 100
    limits = {
        name: real_number(f"--{name}", value, 0.001) / 1000
        for name in ("ttft", "tpot", "latency")
        if (value := getattr(arguments, name)) is not None
    }
    return Targets(**(limits or {"ttft": 1.0, "tpot": 0.1}), share=share)


def _announce_state_limit(sequences: int) -> None:
    if sequences < MAX_SEQS:
        announce(f"The memory for recurrent states lets at most {sequences:,} requests run at once.")


def _engine(arguments: Namespace, workload: Workload) -> Engine:
    if find_device(arguments.device):
        raise WorkbenchError(
            f"--device is for hardware in this machine. For another, use --simulate {arguments.device}."
        )
    usual = statistics.mean(call.prompt_tokens + workload.asked for call in workload.calls)
    cells = workload.longest + round(USUAL_REQUESTS_AT_ONCE * usual)
    if arguments.context is not None:
        cells = whole_number("-c", arguments.context, 1)
    check_workload(workload, cells)
    model = load(arguments.model, arguments.type)
    if workload.longest > model.config.context:
        announce(f"warning: A request exceeds the {model.config.context:,} tokens that the model was trained on.")
    settings = {"threads": arguments.threads, "device": arguments.device, "kv_type": arguments.kv_type}
    with warnings.catch_warnings(action="ignore", category=LongContextWarning):
        # The longest request, and not the pool that all requests share, chooses Phi's RoPE factors.
        engine = Engine(model, arguments.backend, cells, max_model_len=workload.longest + 1, **settings)
    _announce_state_limit(engine.cache.max_sequences)
    return engine


def _remote(arguments: Namespace, is_device: bool) -> Remote:
    if is_device:
        raise WorkbenchError("--url names a server, and not a device. To simulate that server, give --simulate alone.")
    unused = ENGINE_FLAGS | (SCHEDULER_FLAGS if arguments.simulate is None else {})
    if given := [name for name, default in unused.items() if getattr(arguments, name) != default]:
        raise WorkbenchError(f"--{given[0].replace('_', '-')} cannot change the server at --url. Leave it out.")
    return connect(arguments.url, arguments.model, arguments.timeout)


def _server(arguments: Namespace, workload: Workload) -> tuple[Server, str]:
    """How a workload is served, and what a reader must know of its figures."""
    device = chosen_device(arguments.simulate, arguments)
    if not device and (given := deployment(arguments)):
        raise WorkbenchError(
            f"--{min(given)} is for a device that is not here. Add --simulate DEVICE, or leave it out."
        )
    options: dict[str, Any] = {
        "policy": arguments.policy,
        "share_prefixes": arguments.share_prefixes,
        "preempt": arguments.preempt,
    }
    if arguments.budget is not None:
        options["budget"] = whole_number("--budget", arguments.budget, 1)
    if arguments.url is not None:
        remote = _remote(arguments, device is not None)
        if arguments.simulate is None:
            return remote.serve, ""
        steps: StepModel = calibrate_server(remote, CALIBRATION_SECONDS)
        options["cells"] = arguments.context
        announce(repr(steps))
    elif arguments.timeout is not None:
        raise WorkbenchError("--timeout is for a server at --url. Leave it out.")
    elif device:
        kv_type = arguments.kv_type or DEFAULT_KV_TYPE
        sizes: dict[str, Any] = {"context": workload.longest, "concurrency": USUAL_REQUESTS_AT_ONCE} | deployment(
            arguments
        )
        found = estimate(arguments.model, device, arguments.type, kv_type=kv_type, **sizes)
        steps = found.steps
        options["preempt"] |= found.engine != LLAMA_CPP  # as the other engines do by default
        options["cells"] = checked_cells(steps, workload, arguments.context)  # the same in every test of a search
        _announce_state_limit(max_sequences(steps, options["cells"]))
        doubt = f" ESTIMATE, not measured: a simulation of {steps.name}. {found.error_text}"
        return partial(simulate, steps, **options), doubt + f" {SEQUENCES_DOUBT}" * (found.engine == LLAMA_CPP)
    elif arguments.simulate is None:
        return partial(serve, _engine(arguments, workload), **options), ""
    else:
        steps = calibrate(_engine(arguments, workload))
        announce(repr(steps))
    doubt = f" ESTIMATE, not measured: a simulation of {steps.name}, whose steps err by about {steps.error:.0%}."
    return partial(simulate, steps, **options), doubt


def _print(reports: Sequence[Report], targets: Targets, highest: float | None) -> None:
    others = ("failed", "sent late, p99") if "server" in reports[0].conditions else ("preemptions",)
    lines = [["requests/s", *COLUMNS, "within the targets", *others, "in a long run"]]
    for report in reports:
        cells = {row.metric: f"{number(row.median)} {row.unit}" for row in load_rows([report], targets)}
        cells["within the targets"] = percent(report.attainment(targets))
        verdict = judge(report, targets)
        is_too_near = verdict.surely_passes and highest and report.rate > 1.000001 * highest
        cells["in a long run"] = "too near the limit" if is_too_near else verdict.text
        lines.append([rate_text(report.rate), *(cells.get(name, "") for name in lines[0][1:])])
    print_table(lines)


def _keep_capacity(run: Experiment, found: Capacity, reports: Sequence[Report]) -> None:
    about: dict[str, Any] = reports[0].conditions | {"origin": reports[0].origin, "requests": found.requests}
    about["disturbed"] = any(report.disturbed for report in reports)
    for metric, rate in {"highest rate": found.rate, "surely holds": found.low, "surely fails": found.high}.items():
        if found.rate and rate:
            run.record(metric, rate, unit="requests/s", experiment="highest rate", **about)


def _size(arguments: Namespace, workload: Workload, targets: Targets) -> None:
    """Answer --size-for."""
    if not (device := chosen_device(arguments.simulate, arguments)) or arguments.url:
        raise WorkbenchError("--size-for needs a device, as in --simulate h100, and no --url.")
    if given := _given(arguments, ("devices", "context")):
        raise WorkbenchError(f"--size-for chooses the devices, and fills their memory. Leave --{min(given)} out.")
    options = _given(arguments, ("engine", "kv_type", "budget", "policy", "share_prefixes"))
    options |= {"preempt": True} if arguments.preempt else {}
    workload = workload.at_rate(arguments.size_for)
    announce("Simulating a replica of each size at several loads. This can take a minute or two.")
    sizing = fewest_devices(arguments.model, device, workload, targets, arguments.type, **options)
    run = _experiment(arguments)
    with locked_file(run.folder / "load"):
        for layout in sizing.layouts:
            own = sizing.estimates[layout.tensor_parallel]
            about = {"cost_model": own.steps.name, "engine": own.engine, "rate": arguments.size_for, **layout._asdict()}
            run.record("fewest devices", layout.devices, unit="", arm=layout.text, origin="estimated", **about)
        if sizing.layouts:
            print_table([["layout", "devices"], *([own.text, str(own.devices)] for own in sizing.layouts)])
        run.finish(sizing.finding)
    announce(f"The results are in {arguments.output}.")


def _experiment(arguments: Namespace) -> Experiment:
    run = Experiment("load", arguments.output, repeats=1)
    flags = {name: value for name, value in vars(arguments).items() if name not in ("run", "output", "jupyter_options")}
    run.store.results.parameters = flags
    return run


def load_test(arguments: Namespace) -> None:
    check_inputs_are_safe(arguments.output.expanduser().glob("load[.-]*"), [arguments.trace, arguments.model])
    simulated = arguments.simulate is not None or chosen_device(None, arguments) is not None
    searched = arguments.time_scale is None and not arguments.rates
    seconds = DEFAULT_SECONDS if arguments.seconds is None else real_number("--seconds", arguments.seconds, 0)
    targets = _targets(arguments)
    workload = _workload(arguments, _request_count(arguments, simulated, searched))
    if arguments.time_scale is None:
        given = [workload.at_rate(rate) for rate in arguments.rates or [1]]
    else:
        given = [workload.scaled(time=arguments.time_scale)]
    prompt = statistics.median(call.prompt_tokens for call in workload.calls)
    answer = statistics.median(call.answer_tokens for call in workload.calls)
    announce(f"The median request has {prompt:,.0f} tokens in and {answer:,.0f} out, and asks for {workload.asked:,}.")
    if arguments.size_for is not None:
        _size(arguments, workload, targets)
        return
    server, doubt = _server(arguments, workload)
    run = _experiment(arguments)

    def kept(own: Workload) -> Report:
        """Each test is written at once, so that Ctrl-C loses only the one under way."""
        report = server(own)
        has_rate = math.isfinite(own.rate)
        run.keep_rows("all at once" if not has_rate else "search" if searched else "load", load_rows([report], targets))
        pace = f"at {rate_text(own.rate)} a second" if has_rate else "all at once"
        announce(f"{len(own):,} requests {pace}: {percent(report.attainment(targets))} within the targets.")
        for warning in http_warnings([report]):
            announce(f"warning: {warning}")
        return report

    with locked_file(run.folder / "load"):  # two tests in one folder would keep setting each other's files aside
        if searched:
            announce(f"Searching until the rate is settled, for about {exact(seconds)} s at most. --seconds sets that.")
            reports = sweep_rates(kept, workload, targets, seconds=seconds)
            run.keep_rows("load", load_rows(reports, targets))
            finding = search_finding(reports, targets, available=len(workload), seconds=seconds)
        else:
            reports = list(map(kept, given))
            finding = rates_finding(reports, targets)
        if len(reports) > 1 and any(report.answered for report in reports):
            title = "Estimate: " * simulated + finding.headline
            run.show("curves", load_curves(load_rows(reports, targets), targets, title))
            _keep_capacity(run, finding.capacity, reports)
        if reports:
            _print(reports, targets, finding.capacity.rate)
            if reports[0].conditions.get("client") == "same machine":
                doubt = " The client shared this machine's cores with the server."
        doubt += "".join(f" {warning}" for warning in http_warnings(reports))
        run.finish(f"{finding.headline}. {finding.detail}{doubt}")
    announce(f"The results are in {arguments.output}.")
