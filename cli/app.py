"""The commands, and what becomes of their errors. Each command imports what it needs itself."""

import signal
import sys

import typer

from . import convert, data, evaluate, housekeeping, inspect, migrate, port, service, train, verify
from .output import quieten_dependencies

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
app.command("train")(train.train)
app.command("eval")(evaluate.evaluate)
app.command("port")(port.port)
for _command in (service.up, service.nightly, service.join):
    app.command(rich_help_panel="Service")(_command)
for _command in (housekeeping.runs, housekeeping.upload, housekeeping.clean, housekeeping.doctor):
    app.command(rich_help_panel="Housekeeping")(_command)


def main() -> None:
    """Run the command in `sys.argv`."""
    quieten_dependencies()
    # Unwind, so that ranks and servers are stopped as they are on Ctrl-C.
    for sent in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(sent) is not signal.SIG_IGN:
            signal.signal(sent, lambda number, _: sys.exit(128 + number))
    app(prog_name="megaferry")
