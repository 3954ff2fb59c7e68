"""What the commands share: options, their parsing, and how a command ends."""

import ast
import contextlib
import os
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Annotated, Any

import typer

from vecrt.system import native

ENV_HELP = "A Gymnasium id, module:Id to import it first, or module:function for a factory."
EnvId = Annotated[str, typer.Argument(metavar="ENV_ID", help=ENV_HELP)]
EnvKwargs = Annotated[
    list[str] | None, typer.Option("--env-kwarg", metavar="KEY=VALUE", help="For the env. Repeatable.")
]
NumWorkers = Annotated[int | None, typer.Option(min=0, help="Worker processes. Default: the usable cores.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]

_WORDS = {"true": True, "false": False, "none": None, "null": None}


def parse_pairs(option: str, pairs: list[str] | None, paths: Sequence[str] = ()) -> dict[str, Any]:
    """Read KEY=VALUE, where the value is a Python literal, or else text."""
    values: dict[str, Any] = {}
    for pair in pairs or ():
        key, equals, text = pair.partition("=")
        if not key or not equals:
            raise ValueError(f"{option} takes KEY=VALUE, got {pair!r}")
        try:
            values[key] = value = ast.literal_eval(text)
        except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            values[key] = _WORDS.get(text.lower(), text)
        else:
            if key in paths and not isinstance(value, str) and not text.startswith(("[", "(")):
                values[key] = text  # A path such as 0.10 is no number.
    return values


@contextlib.contextmanager
def command(interrupted: Callable[[], str] = lambda: "interrupted") -> Iterator[None]:
    """Turn errors into a line on stderr. Standard output is kept for the result, whatever envs print."""
    sys.path.append(os.getcwd())  # For `module:Id`: a console script does not look there.
    # Under `nohup` a hang-up is ignored, and stays so.
    fatal = [each for each in native.STOP_SIGNALS if signal.getsignal(each) is signal.SIG_DFL]
    for number in fatal:
        signal.signal(number, signal.default_int_handler)
    sys.stdout.flush()
    stdout = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    except KeyboardInterrupt:
        print(interrupted(), file=sys.stderr)
        raise typer.Exit(130) from None
    except Exception as error:
        if os.environ.get("VECRT_TRACEBACK"):
            raise
        # The notes have a worker's traceback, which points into the user's env.
        print(
            f"error: {str(error) or type(error).__name__}",
            *getattr(error, "__notes__", ()),
            sep="\n",
            file=sys.stderr,
        )
        raise typer.Exit(1) from None
    finally:
        sys.stdout.flush()
        os.dup2(stdout, 1)
        os.close(stdout)
        for number in fatal:
            signal.signal(number, signal.SIG_DFL)
