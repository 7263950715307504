"""The kinds of table that a caller may pass, and gets back. None of their libraries is a dependency."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from gpuplan.errors import BadInput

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

    def joined(self, kept: list[int], num_rows: int, new: NewColumns) -> Any:
        """A table of the same kind: its first rows in the columns `kept`, and then the new columns."""
        raise NotImplementedError


class PandasFrame(Frame):
    def rows(self) -> Iterable[Sequence[Any]]:
        return self.data.itertuples(index=False, name=None)

    def joined(self, kept: list[int], num_rows: int, new: NewColumns) -> Any:
        frame = self.data.iloc[:num_rows, kept].copy()
        for name, cells in new.items():
            frame[name] = cells
        return frame


class PolarsFrame(Frame):
    def rows(self) -> Iterable[Sequence[Any]]:
        return self.data.iter_rows()

    def joined(self, kept: list[int], num_rows: int, new: NewColumns) -> Any:
        answers = type(self.data)(dict(new), strict=False)
        return self.data[:num_rows, kept].hstack(answers) if kept else answers


class ArrowFrame(Frame):
    @property
    def columns(self) -> list[Any]:
        return list(self.data.column_names)

    def rows(self) -> Iterable[Sequence[Any]]:
        return zip(*(column.to_pylist() for column in self.data.columns), strict=True)

    def joined(self, kept: list[int], num_rows: int, new: NewColumns) -> Any:
        import pyarrow as pa

        table = self.data.slice(0, num_rows).select(kept)
        for name, cells in new.items():
            table = table.append_column(name, pa.array(cells))
        return table


class DatasetFrame(ArrowFrame):
    def rows(self) -> Iterable[Sequence[Any]]:
        return ArrowFrame(self.data.with_format("arrow")[:]).rows()  # undecoded, so an image stays its bytes

    def joined(self, kept: list[int], num_rows: int, new: NewColumns) -> Any:
        if not kept:
            return type(self.data).from_dict(dict(new))
        dataset = self.data.select(range(num_rows)).select_columns([self.columns[index] for index in kept])
        for name, cells in new.items():
            dataset = dataset.add_column(name, cells)
        return dataset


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
