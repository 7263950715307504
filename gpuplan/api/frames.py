"""The kinds of table that a caller may pass, and gets back. None of their libraries is a dependency."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from gpuplan.errors import BadInput
from gpuplan.job.table.cells import unpadded

NewColumns = Mapping[str, list[Any]]


class Frame:
    """A caller's table."""

    def __init__(self, data: Any) -> None:
        self.data = data

    @property
    def columns(self) -> list[Any]:
        return list(self.data.columns)

    def rows(self) -> Iterable[Sequence[Any]]:
        raise NotImplementedError

    def joined(self, kept: list[int], rows: Sequence[int], new: NewColumns) -> Any:
        """A table of the same kind: those rows in the columns `kept`, and then the new columns."""
        raise NotImplementedError


class PandasFrame(Frame):
    def rows(self) -> Iterable[Sequence[Any]]:
        return map(_unpadded, self.data.itertuples(index=False, name=None))

    def joined(self, kept: list[int], rows: Sequence[int], new: NewColumns) -> Any:
        frame = self.data.iloc[list(rows), kept].copy()
        for name, cells in new.items():
            frame[name] = cells
        return frame


class PolarsFrame(Frame):
    def rows(self) -> Iterable[Sequence[Any]]:
        return map(_unpadded, self.data.iter_rows())

    def joined(self, kept: list[int], rows: Sequence[int], new: NewColumns) -> Any:
        answers = type(self.data)(dict(new), strict=False)
        return self.data[list(rows), kept].hstack(answers) if kept else answers


class ArrowFrame(Frame):
    @property
    def columns(self) -> list[Any]:
        return list(self.data.column_names)

    def rows(self) -> Iterable[Sequence[Any]]:
        from gpuplan.job.table.arrow_cells import to_python

        return map(_unpadded, zip(*map(to_python, self.data.columns), strict=True))

    def joined(self, kept: list[int], rows: Sequence[int], new: NewColumns) -> Any:
        import pyarrow as pa

        is_prefix = not rows or rows[-1] == len(rows) - 1  # then nothing need be copied
        table = (self.data.slice(0, len(rows)) if is_prefix else self.data.take(list(rows))).select(kept)
        for name, cells in new.items():
            table = table.append_column(name, pa.array(cells))
        return table


class DatasetFrame(ArrowFrame):
    def rows(self) -> Iterable[Sequence[Any]]:
        return ArrowFrame(self.data.with_format("arrow")[:]).rows()  # undecoded, so an image stays its bytes

    def joined(self, kept: list[int], rows: Sequence[int], new: NewColumns) -> Any:
        if not kept:
            return type(self.data).from_dict(dict(new))
        dataset = self.data.select(rows).select_columns([self.columns[index] for index in kept])
        for name, cells in new.items():
            dataset = dataset.add_column(name, cells)
        return dataset


def _unpadded(row: Sequence[Any]) -> Sequence[Any]:
    """A frame's objects mostly come from Arrow, which gives each the keys of all the others."""
    return [cell if type(cell) is str else unpadded(_as_mapping(cell), dict) for cell in row]


def _as_mapping(cell: Any) -> Any:
    """pandas holds an Arrow map as a list of pairs."""
    if not (type(cell) is list and cell and all(type(x) is tuple and len(x) == 2 and type(x[0]) is str for x in cell)):
        return cell
    return dict(cell) if len(dict(cell)) == len(cell) else cell


def as_frame(data: Any) -> Frame | None:
    """None if `data` is no library's table."""
    kinds = {(kind.__module__.partition(".")[0], kind.__name__) for kind in type(data).__mro__}
    if ("polars", "LazyFrame") in kinds:
        raise BadInput("the data is a LazyFrame. Pass `data.collect()`.")
    if ("datasets", "DatasetDict") in kinds:
        raise BadInput(f"the data is a DatasetDict. Pass one of its splits: {', '.join(map(str, data))}.")
    if hasattr(data, "itertuples"):
        return PandasFrame(data)
    if ("polars", "DataFrame") in kinds:
        return PolarsFrame(data)
    if ("datasets", "Dataset") in kinds:
        return DatasetFrame(data)
    if kinds & {("pyarrow", "Table"), ("pyarrow", "RecordBatch")}:
        return ArrowFrame(data)
    return None
