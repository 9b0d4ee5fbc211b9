import pytest

from bharal.data.table import Text, merge_levels
from bharal.io.reader import read_sheet
from bharal.io.source import ReadOptions


@pytest.fixture
def read(tmp_path):
    """Return a function that reads a file's columns as lists, with None for a missing level."""

    def read(content, notices=None, **options):
        path = tmp_path / "table.csv"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        notify = ([] if notices is None else notices).append
        sheet = read_sheet(path, notify, ReadOptions(**options))
        columns = {
            name: merge_levels(name, column, notify) if isinstance(column, Text) else column
            for name, column in sheet.read_table(sheet.column_names).columns.items()
        }
        return {
            name: [[*column.levels, None][code] for code in column.codes]
            if isinstance(column, Text)
            else column.tolist()
            for name, column in columns.items()
        }

    return read
