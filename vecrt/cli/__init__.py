"""The `vecrt` command."""

from typing import Annotated

import typer

import vecrt
from vecrt.cli.bench import bench
from vecrt.cli.learn import compare, evaluate, export, train

app = typer.Typer(
    help="Step reinforcement-learning environments in parallel, and train on them.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for _command in (bench, train, evaluate, compare, export):
    app.command()(_command)


def _print_version(is_asked: bool) -> None:
    if is_asked:
        print(f"vecrt {vecrt.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    pass
