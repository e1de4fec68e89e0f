"""The commands, and what becomes of their errors. Each command imports what it needs itself."""

import gc
import os
import signal
import sys
from typing import Annotated

import typer

from . import (
    convert,
    data,
    evaluate,
    housekeeping,
    inspect,
    migrate,
    plan,
    port,
    service,
    train,
    verify,
)
from .output import quieten_dependencies

_DECISIVE = ("megaferry", "torch", "megatron-core", "transformers", "peft", "transformer-engine")

app = typer.Typer(
    help="Take language models from Hugging Face into Megatron-Core and back, with proof.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command("migrate")(migrate.migrate)
app.command("inspect")(inspect.inspect)
app.command("import")(convert.import_model)
app.command("export")(convert.export_checkpoint)
app.command("verify")(verify.verify)
app.command("data")(data.data)
app.command("plan")(plan.plan)
app.command("train")(train.train)
app.command("eval")(evaluate.evaluate)
app.command("port")(port.port)
for _command in (service.up, service.nightly, service.join):
    app.command(rich_help_panel="Service")(_command)
for _command in (housekeeping.runs, housekeeping.upload, housekeeping.clean, housekeeping.doctor):
    app.command(rich_help_panel="Housekeeping")(_command)


def _print_versions(is_asked: bool) -> None:
    if is_asked:
        from importlib.metadata import distributions

        for name in _DECISIVE:
            found = next(iter(distributions(name=name)), None)
            print(name, found.version if found else "is not installed")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option(
            "--version",
            callback=_print_versions,
            is_eager=True,
            help="Print our version, and those of the packages that decide a result.",
        ),
    ] = False,
) -> None:
    pass


def main() -> None:
    """Run the command in `sys.argv`."""
    quieten_dependencies()
    # Imports make a million objects that all stay, and collecting among them takes seconds.
    gc.set_threshold(50_000)
    # As in the ranks: torch then faults a large tensor in by huge pages.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    # Unwind, so that ranks and servers are stopped as they are on Ctrl-C.
    for sent in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(sent) is not signal.SIG_IGN:
            signal.signal(sent, lambda number, _: sys.exit(128 + number))
    app(prog_name="megaferry")
