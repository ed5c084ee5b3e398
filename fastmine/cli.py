"""The `fastmine` command."""

import logging
import sys

from fastmine.extras import require


def main(arguments: list[str] | None = None) -> None:
    """Runs a command. Faults in the user's input end it with their message, not a traceback."""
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
        app.add_typer(require("fastmine.train.commands", "train").app)
        app.add_typer(require("fastmine.reproduce.cli", "train").app, name="reproduce")
        app(arguments, prog_name="fastmine")
    except (ValueError, OSError, ModuleNotFoundError) as error:
        print(f"fastmine: {error}", file=sys.stderr)
        sys.exit(1)
    finally:
        log.removeHandler(handler)
