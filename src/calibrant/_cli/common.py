"""Console output, input and path checks for all commands that read files."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from rich.console import Console

from calibrant._cli.flags import InputFlags, ScoreFlags
from calibrant._io.dataset import Dataset, ReadPurpose
from calibrant._io.loading import open_dataset
from calibrant._io.readers import expand_paths
from calibrant._io.table import ReadOptions
from calibrant._maps.input_spec import InputSpec

_PIPE_WIDTH = 130


def create_console() -> Console:
    """Return a console for standard output. If that is not a terminal, it is made wide enough for the tables."""
    console = Console(highlight=False)
    return console if console.is_terminal else Console(highlight=False, width=_PIPE_WIDTH)


@contextmanager
def show_progress(description: str) -> Iterator[Callable[[float], None]]:
    """Show a progress bar on standard error, if that is a terminal. Yield a callback for the completed fraction."""
    console = Console(stderr=True)
    if not console.is_terminal:
        yield lambda fraction: None
        return
    from rich.progress import Progress

    with Progress(console=console, transient=True) as progress:
        task = progress.add_task(description, total=1)
        yield lambda fraction: progress.update(task, completed=fraction)


def build_read_options(flags: ScoreFlags, stored: InputSpec | None = None) -> ReadOptions:
    """Return the parser options in `flags`. The encoding of a `stored` spec is the fallback for non-Unicode text."""
    options = ReadOptions(
        encoding=flags.encoding, has_header=flags.header, sheet=flags.sheet, has_quoting=not flags.no_quotes
    )
    return replace(options, fallback_encoding=stored.encoding) if stored and stored.encoding else options


def open_input(
    files: Sequence[str],
    flags: InputFlags,
    notion: str,
    *,
    purpose: ReadPurpose = "inference",
    allows_models: bool = True,
    **spec_fields: Any,
) -> Dataset:
    """Open `files` as one dataset.

    Args:
        files: Paths, directories or glob patterns.
        flags: The shared input flags.
        notion: The value of --notion.
        purpose: What the rows will be used for.
        allows_models: Whether several prediction columns may be different models.
        **spec_fields: Fields of `InputSpec` that only some commands have flags for, such as `by`.
    """
    flags = flags.resolve_label_file()
    spec = flags.build_spec(notion, **spec_fields)
    if spec.duration and (spec.time or spec.features):
        raise ValueError("--time and --features cannot allow for censoring. With --duration, only --by is supported.")
    return open_dataset(files, flags.labels, spec, build_read_options(flags), purpose, allows_models)


def list_input_paths(files: Sequence[str], flags: InputFlags) -> list[str]:
    """Return every file that a command reads, including the label files."""
    label_path = flags.resolve_label_file().labels
    return [*expand_paths(files), *(expand_paths([label_path]) if label_path else ())]


def check_output_path(output: Path, inputs: Iterable[str | Path]) -> None:
    """Raise ValueError if the directory of `output` does not exist, or if `output` is one of `inputs`."""
    if not output.resolve().parent.is_dir():
        raise ValueError(f"Cannot write {output}: its directory does not exist.")
    for path in inputs:
        source = Path("/dev/stdin" if path == "-" else path)
        if output.exists() and source.exists() and output.samefile(source):
            raise ValueError(f"Writing {output} would overwrite the input. Choose another name.")
