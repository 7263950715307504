"""Which files a table is in: those that are named, or that a glob or a folder holds."""

import glob
import json
import os
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from gpuplan.errors import BadInput
from gpuplan.job.table.source import read_errors, split_name
from gpuplan.units import count

# The extensions that are looked for in a folder. Those of one entry can be shards of one table.
JSON = (".jsonl", ".ndjson", ".json")
_TABLES = ((".csv",), (".tsv", ".tab"), JSON, (".parquet", ".pq"), (".arrow", ".feather", ".ipc"), (".xlsx", ".xlsm"))
TEXTS = (".txt", ".md", ".rst")
# Files that are rows. A folder is searched for these only if it has no table or text.
DOCUMENTS: dict[str, tuple[str, ...]] = {
    "pdf": (".pdf",),
    "image": (".png", ".jpg", ".jpeg", ".webp", ".avif", ".gif", ".bmp", ".tif", ".tiff", ".jp2", ".ppm"),
    "audio": (
        ".wav",
        ".flac",
        ".mp3",
        ".ogg",
        ".oga",
        ".opus",
        ".m4a",
        ".mp4",
        ".webm",
        ".aac",
        ".aiff",
        ".amr",
        ".wma",
    ),
}
_ABOUT_THE_DATA = ("readme.md", "readme.txt", "dataset_info.json", "dataset_infos.json")


@dataclass(frozen=True)
class TableFiles:
    """A table's files, in the order of its rows."""

    paths: tuple[str, ...]
    folder: Path  # that holds them all
    is_one_file: bool  # one was named, and not found in a folder or by a glob
    notes: tuple[str, ...] = ()

    @classmethod
    def find(cls, sources: str | Sequence[str], own: Collection[Path] = ()) -> "TableFiles":
        """`own` are what an earlier run of the same command has written. A glob or a folder would now take them in."""
        sources = [sources] if isinstance(sources, str) else sources
        notes: list[str] = []
        skipped = set(map(os.path.realpath, own))
        paths = [path for source in sources for path in _expanded(source, skipped, notes)]
        is_one_file = paths == [sources[0]]
        if not is_one_file:
            paths = _without(skipped, paths, notes)
            _check_several(sources, paths)
        places = (_root(source) for source in sources)
        return cls(tuple(paths), Path(os.path.commonpath(list(places))), is_one_file, tuple(notes))

    @property
    def are_texts(self) -> bool:
        """True if each file is one row's text."""
        return not self.is_one_file and all(split_name(path)[1] in TEXTS for path in self.paths)

    @property
    def document_kind(self) -> str | None:
        """The key of `DOCUMENTS` that all of the files are of, if there is one."""
        extensions = {Path(path).suffix.lower() for path in self.paths}
        return next((kind for kind, known in DOCUMENTS.items() if extensions <= set(known)), None)


def is_table_name(path: str) -> bool:
    return any(split_name(path)[1] in extensions for extensions in _TABLES)


def _root(source: str) -> str:
    """The folder that a source is, or is in."""
    path = Path(os.path.abspath(os.path.expanduser(source)))
    return str(next(folder for folder in (path, *path.parents) if os.path.isdir(folder)))


def _expanded(source: str, skipped: Collection[str], notes: list[str]) -> list[str]:
    path = os.path.expanduser(source)
    if os.path.isdir(path):
        with read_errors(source):
            return _in_folder(Path(path), skipped, notes)
    if os.path.lexists(path) or not re.search(r"[*?]|\[.+\]", source):
        return [source]
    # A link that leads nowhere stays among them, so that it is named when its turn comes.
    matches = [one for one in glob.glob(path, recursive=True) if ".gpuplan/" not in one and not os.path.isdir(one)]
    if not matches:
        raise BadInput(f"No file matches {source}. Check the pattern, and the folder that you are in.")
    return sorted(matches, key=_natural_order)


def _in_folder(folder: Path, skipped: Collection[str], notes: list[str]) -> list[str]:
    """A saved dataset's files; or else the tables at any depth; or else the text files; or else the documents."""
    if (folder / "dataset_dict.json").is_file():
        splits = sorted(state.parent for state in folder.glob("*/state.json"))
        if len(splits) != 1:
            raise BadInput(f"{folder} is a DatasetDict. Give one of its splits: {', '.join(map(str, splits))}.")
        folder = splits[0]
    if (folder / "state.json").is_file() and (folder / "dataset_info.json").is_file():
        return _saved_dataset(folder)
    if (folder / "_delta_log").is_dir():
        raise BadInput(f"{folder} is a Delta table, whose files hold deleted rows too. Export it as Parquet.")
    files = _without(skipped, sorted(_walk(folder), key=_natural_order), notes)
    groups = [[file for file in files if split_name(file)[1] in extensions] for extensions in (*_TABLES, TEXTS)]
    found = list(filter(None, groups))
    if not found:
        groups = [[file for file in files if Path(file).suffix.lower() in known] for known in DOCUMENTS.values()]
        found = list(filter(None, groups))
    if not found:
        raise BadInput(
            f"{folder} is a folder with no tables, texts, PDFs, images or sound. Name the files, or give a glob."
        )
    if len(found) > 1:
        examples = " and ".join(os.path.basename(group[0]) for group in found)
        pattern = folder / "**" / f"*{Path(max(found, key=len)[0]).suffix}"
        raise BadInput(f"{folder} holds files of several kinds, such as {examples}. Choose by a glob: '{pattern}'")
    if others := set(files) - set(found[0]):
        notes.append(f"Passed over {count(len(others), 'file')} of other kinds, such as {min(others)}.")
    return found[0]


def _walk(folder: Path) -> Iterator[str]:
    """The files in a folder, less hidden ones, Spark's markers, gpuplan's own folders and Office's lock files."""

    def is_data(name: str) -> bool:
        is_marker = re.fullmatch(r"_(SUCCESS|temporary|(common_)?metadata|(committed|started)_\d+|_MACOSX)", name)
        is_aside = name.startswith((".", "~$")) or name.endswith(".gpuplan") or name.lower() in _ABOUT_THE_DATA
        return not (is_marker or is_aside)

    for entry in filter(lambda entry: is_data(entry.name), folder.iterdir()):
        if entry.is_dir():
            yield from _walk(entry)
        else:
            yield str(entry)


def _saved_dataset(folder: Path) -> list[str]:
    """The shards that `Dataset.save_to_disk` has listed. The folder may hold caches of `map` beside them."""
    try:
        return [
            str(folder / entry["filename"]) for entry in json.loads((folder / "state.json").read_bytes())["_data_files"]
        ]
    except (ValueError, KeyError, TypeError):
        raise BadInput(f"{folder / 'state.json'} lists no data files. Save the dataset again.") from None


def _without(skipped: Collection[str], paths: Sequence[str], notes: list[str]) -> list[str]:
    own = [path for path in paths if os.path.realpath(path) in skipped] if skipped else []
    notes += (f"{path} is this run's own, and is not read as input." for path in own)
    return [path for path in paths if path not in own]


def _check_several(sources: Sequence[str], paths: Sequence[str]) -> None:
    if not paths:
        raise BadInput(f"{' '.join(sources)} holds only this run's own output. Name the input.")
    seen: dict[tuple[str, ...], str] = {}
    for path in paths:
        if path == "-" or (os.path.exists(path) and not os.path.isfile(path)):
            raise BadInput(f"{path} is a pipe or a device, which can be read only alone. Save it to a file.")
        place = os.path.realpath(os.path.dirname(path)), *split_name(path)  # a linked folder is the same one
        if place in seen and os.path.basename(seen[place]) == os.path.basename(path):
            raise BadInput(f"{path} is given twice, so its rows would be too. Give it once.")
        if place in seen:
            raise BadInput(f"{seen[place]} and {path} are one file, packed in two ways. Leave one out by a glob.")
        seen[place] = path


def _natural_order(path: str) -> list[str | int]:
    """So that part-2 comes before part-10."""
    return [int(piece) if index % 2 else piece for index, piece in enumerate(re.split(r"([0-9]+)", path))]
