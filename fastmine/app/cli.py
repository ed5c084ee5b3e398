"""The `fastmine` command."""

import logging
import re
import sys

from fastmine.app.allocator import reuse_freed_memory
from fastmine.console import expanded_arguments, print_in_utf8
from fastmine.extras import require

MEMORY_ADVICE = (
    "Training needs less with a lower --chunk-size or --image-size. An .npz or idx file is read "
    "whole, while a folder of images may be of any size."
)


def main(arguments: list[str] | None = None) -> None:
    """Runs a command and raises `SystemExit`. With no `arguments`, it is the process's own."""
    if arguments is None:
        reuse_freed_memory()
        print_in_utf8()
        arguments = expanded_arguments()
    sys.exit(_run(arguments))


def _run(arguments: list[str]) -> int:
    """The exit status. Faults in the user's input print their message, not a traceback."""
    log, handler = logging.getLogger("fastmine"), logging.StreamHandler()
    log.setLevel(logging.INFO)
    log.addHandler(handler)
    try:
        app = require("typer", "train").Typer(
            help="Train, evaluate and use an embedding of images. Faces must already be cropped.",
            no_args_is_help=True,
            add_completion=False,
            pretty_exceptions_enable=False,
        )
        app.add_typer(require("fastmine.app.commands.training", "train").app)
        app.add_typer(require("fastmine.app.commands.inference", "train").app)
        app.add_typer(require("fastmine.app.reproduce.cli", "train").app, name="reproduce")
        app(arguments, prog_name="fastmine")
    except SystemExit as ended:
        return int(ended.code or 0)
    except (ValueError, OSError, ModuleNotFoundError) as error:
        print(f"fastmine: {error}", file=sys.stderr)
    except (MemoryError, RuntimeError) as error:
        # Torch has no type for running out of memory on a CPU.
        if isinstance(error, RuntimeError) and not re.search(r"(allocate|of) memory", str(error)):
            raise
        print(f"fastmine: out of memory. {MEMORY_ADVICE}\n{error}", file=sys.stderr)
    finally:
        log.removeHandler(handler)
    return 1
