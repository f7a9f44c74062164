"""Fit the devices' efficiency to the published speeds, and write `data/devices/`'s derived files."""

from workbench.cost import published_servers
from workbench.cost.device_fit import fitted, held_out, published_rows
from workbench.cost.devices import USABLE_MEMORY
from workbench.cost.published_errors import held_out_errors, run_errors
from workbench.cost.subject import subject
from workbench.files import shipped, write_text
from workbench.results.tables import csv_text


def write(name: str, lines: list[dict[str, str]]) -> None:
    write_text(shipped("data") / "devices" / f"{name}.csv", csv_text(list(lines[0]), lines, line_end="\n"))


def fit_servers() -> None:
    runs = published_servers.published_runs()
    fits = published_servers.fits(runs)
    write("server-efficiency", [{name: f"{value:.4g}" for name, value in fits[None]._asdict().items()}])
    write("servers-held-out", lines := list(published_servers.held_out(runs, fits)))
    groups = {shape: [shape] for shape in fits if shape}
    mixtures = [shape for shape in groups if subject(shape).blueprint.experts]
    for name, shapes in (groups | {"dense": groups.keys() - set(mixtures), "mixtures": mixtures}).items():
        ttft, tpot = run_errors([line for line in lines if line["shape"] in shapes]).values()
        print(f"{name}: {tpot.rows} runs, TPOT error median {tpot.median:.1%}, p90 {tpot.p90:.1%};", end=" ")
        print(f"published ÷ estimated: TPOT {tpot.factor:.2f}, TTFT {ttft.factor:.2f}")


def fit_llama_cpp() -> None:
    rows = published_rows()
    fits = {kind: fitted([row for row in rows if row.kind == kind])._asdict() for kind in USABLE_MEMORY}
    write("efficiency", [{"kind": kind} | {name: f"{x:.4g}" for name, x in own.items()} for kind, own in fits.items()])
    write("held-out", [row.line | {"estimated_tok_s": f"{rate:.2f}"} for row, rate in held_out(rows)])
    for kind in (None, *USABLE_MEMORY):
        for phase, error in held_out_errors(kind).items():
            print(f"{kind or 'all'}, {phase}: median {error.median:.1%}, p90 {error.p90:.1%}, {error.rows} rows")


if __name__ == "__main__":
    fit_llama_cpp()
    fit_servers()
