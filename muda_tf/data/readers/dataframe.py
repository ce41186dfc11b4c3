"""Reader for pandas DataFrames."""

import sys
from typing import Any

from muda_tf.data.readers.annotation_file import Table, format_cell
from muda_tf.data.readers.table_reader import TableReader


class DataFrameReader(TableReader):
    def accepts(self, location: Any) -> bool:
        # A caller that holds a DataFrame has already imported pandas.
        pandas = sys.modules.get("pandas")
        return pandas is not None and isinstance(location, pandas.DataFrame)

    def read_table(self, location: Any) -> Table:
        has_header = list(location.columns) != list(range(location.shape[1]))
        has_data_index = location.index.dtype.kind not in "iu"
        frame = location.reset_index(allow_duplicates=True) if has_data_index else location
        names = list(map(str, frame.columns)) if has_header else []
        rows = frame.astype(object).where(frame.notna(), None).itertuples(index=False, name=None)
        cells = (list(map(format_cell, row)) for row in rows)
        return Table("DataFrame", names, "row").load_rows(enumerate(cells))
