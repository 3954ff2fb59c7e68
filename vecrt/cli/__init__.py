"""The `vecrt` command."""

import typer

from vecrt.cli.bench import bench
from vecrt.cli.learn import evaluate, train

app = typer.Typer(
    help="Step reinforcement-learning environments in parallel, and train on them.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for _command in (bench, train, evaluate):
    app.command()(_command)
