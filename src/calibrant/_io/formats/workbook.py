"""Reader for Excel and ODS workbooks, and an editor that appends columns to an .xlsx worksheet.

The editor modifies the sheet's XML, so that everything else in the workbook stays unchanged. Existing libraries are
unsuitable: openpyxl drops the cached values of formulas, and WolfXL takes quadratic time in the number of new cells.
"""

import datetime
import posixpath
import shutil
import zipfile
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import polars as pl
from lxml import etree
from python_calamine import CalamineError, CalamineWorkbook, CellError
from xlsxwriter.utility import xl_cell_to_rowcol, xl_range, xl_range_abs, xl_rowcol_to_cell

from calibrant._io.formats import common
from calibrant._io.formats.common import HEADER_SEARCH_ROWS, InputFile
from calibrant._io.table import (
    HEAD_ROWS,
    ROW_NUMBER,
    BatchIterator,
    ColumnBuilder,
    InputTable,
    ReadOptions,
    find_empty_rows,
    to_column_key,
)
from calibrant._io.writing import MAX_SHEET_COLUMNS
from calibrant._utils import limits
from calibrant._utils.text import format_list

type _SheetRows = list[list[Any]]  # An empty cell is "".
type _CellValues = Sequence[str | float | None]

_EDITABLE_SUFFIXES = ".xlsx", ".xlsm"
_WORKBOOK_MEMBER = "xl/workbook.xml"


def _convert_cell(cell: object) -> object:
    """Convert an integer-valued float to int, an error to its text, and an empty cell to None."""
    if type(cell) is float:
        return int(cell) if cell.is_integer() and abs(cell) < 2**53 else cell
    if isinstance(cell, CellError):
        return cell.value
    return None if cell == "" else cell


def _read_sheets(source: InputFile) -> dict[str, _SheetRows]:
    if zipfile.is_zipfile(source.path):
        with zipfile.ZipFile(source.path) as archive:
            common.check_decompressed_size(sum(member.file_size for member in archive.infolist()), source.path)
    sheets = {}
    try:
        with source.path.open("rb") as file, CalamineWorkbook.from_filelike(file) as workbook:
            for name in workbook.sheet_names:
                sheet = workbook.get_sheet_by_name(name, load_merged_cells=False)
                sheets[name] = sheet.to_python(skip_empty_area=False, preserve_errors=True)
    except CalamineError as error:
        raise ValueError(f"{source.name} cannot be read as a workbook: {error}") from None
    return sheets


def _select_sheet(sheets: Mapping[str, _SheetRows], options: ReadOptions, file_name: str) -> str:
    """Return the name of the only sheet that holds a table, preferring sheets with a requested column."""
    keys = options.requested_keys

    def has_requested_column(name: str) -> bool:
        return any(to_column_key(str(cell)) in keys for row in sheets[name][:HEADER_SEARCH_ROWS] for cell in row)

    names = [name for name in sheets if options.sheet is None or to_column_key(name) == to_column_key(options.sheet)]
    candidates = [name for name in names if len(sheets[name]) > 1 and (len(sheets[name][0]) > 1 or len(names) == 1)]
    candidates = list(filter(has_requested_column, candidates)) or candidates
    if len(candidates) == 1:
        return candidates[0]
    if len(sheets) == len(names) == 1:
        raise ValueError(f"{file_name} has no rows.")
    problem = "several sheets with a table" if candidates else "no sheet with a table" if names else "no such sheet"
    raise ValueError(f"{file_name} has {problem}. Choose with --sheet from {format_list(list(sheets))}.")


class WorkbookTable(InputTable):
    """One sheet of a workbook, in which each cell has its own type. Row numbers are those of the sheet."""

    def __init__(self, source: InputFile, options: ReadOptions) -> None:
        self.name = source.name
        self._source = source
        sheets = _read_sheets(source)
        self._n_sheets = len(sheets)
        self._sheet_name = _select_sheet(sheets, options, self.name)
        self._rows = rows = sheets[self._sheet_name]

        first_rows = rows[:HEADER_SEARCH_ROWS]
        text_rows = [["" if cell == "" else str(_convert_cell(cell)) for cell in row] for row in first_rows]
        start, self._has_header = common.find_header(text_rows, options)
        self._data_start = start + 1 if self._has_header else start
        self._data_rows = rows[self._data_start :]
        indices = [index for index in range(len(rows[0])) if any(row[index] != "" for row in rows[start:])]
        self.header = [text_rows[start][index] if self._has_header else "" for index in indices]
        self._column_indices = dict(zip(self.columns, indices, strict=True))
        if options.has_outcomes:
            self.check_last_row()

    def check_last_row(self) -> None:
        last_index = max(index for index, row in enumerate(self._rows) if any(cell != "" for cell in row))
        common.check_not_totals_row(self, self._rows[last_index], last_index + 1)

    def _get_cells(self, name: str) -> list[Any]:
        index = self._column_indices[name]
        return [row[index] for row in self._data_rows]

    def _build_frame(self, columns: Sequence[str]) -> pl.DataFrame:
        series = [common.build_series(name, list(map(_convert_cell, self._get_cells(name)))) for name in columns]
        row_numbers = pl.int_range(self._data_start + 1, len(self._rows) + 1, eager=True)
        return pl.DataFrame([*series, row_numbers.alias(ROW_NUMBER)])

    @cached_property
    def head(self) -> pl.DataFrame:
        return self._build_frame(self.columns).head(HEAD_ROWS)

    def _check_calculated(self, name: str) -> None:
        """Raise `ValueError` if a column holds formulas that a library wrote with an empty or zero cached value."""
        if self._source.suffix not in _EDITABLE_SUFFIXES or any(cell not in ("", 0) for cell in self._get_cells(name)):
            return
        sheet = _SheetXml(self._source.path, self._sheet_name)
        if sheet.is_uncalculated_formula(self._data_start, self._column_indices[name]):
            raise ValueError(f"The formulas in {name!r} were never calculated. Open {self.name} in Excel and save it.")

    def iter_batches(self, columns: Sequence[str]) -> BatchIterator:
        for name in columns:
            self._check_calculated(name)
        yield self._build_frame(columns), 1.0

    def is_blank_line(self, row_numbers: pl.Series) -> pl.Series:
        frame = self._build_frame(self.columns)
        return row_numbers.is_in(frame[ROW_NUMBER].filter(find_empty_rows(frame)).implode())

    def iter_lossless_batches(self) -> BatchIterator:
        # Calamine returns a date before 1900 as a time of day, which loses its value.
        for name in self.columns:
            cells = self._get_cells(name)
            times = {cell for cell in cells if isinstance(cell, datetime.time)}
            if times == {datetime.time()} or (times and any(isinstance(cell, datetime.date) for cell in cells)):
                raise ValueError(f"{name!r} seems to hold dates of 1900 or before. Only .xlsx output keeps those.")
        return super().iter_lossless_batches()

    def write_copy(self, path: Path, input_columns: Sequence[str], build_columns: ColumnBuilder) -> None:
        """Write a copy. An .xlsx or .xlsm copy in the same format differs only by cells to the right of the table."""
        suffix = path.suffix.lower()
        if suffix != self._source.suffix or suffix not in _EDITABLE_SUFFIXES:
            if suffix == ".xlsx" and self._n_sheets > 1:
                raise ValueError(f"Only one sheet of {self.name} can be kept. Save it as .xlsx first, or write .csv.")
            super().write_copy(path, input_columns, build_columns)
            return
        sheet = _SheetXml(self._source.path, self._sheet_name)
        batch, fraction = next(self.iter_batches(input_columns))
        batch = batch.filter(~(batch[ROW_NUMBER] - 1).is_in(sheet.list_totals_rows()))
        new_columns = build_columns(batch, fraction)
        values_by_row: dict[int, _CellValues] = dict(zip(batch[ROW_NUMBER] - 1, new_columns.rows(), strict=True))
        if self._has_header:
            values_by_row[self._data_start - 1] = new_columns.columns
        sheet.append_columns(new_columns.columns, values_by_row)
        sheet.save(path)


def _get_column_index(cell: etree._Element) -> int:
    """Return the column of a `c` element. Without a cell reference, that is its position in the row."""
    return xl_cell_to_rowcol(cell.get("r"))[1] if cell.get("r") else cell.getparent().index(cell)


def _parse_range(element: etree._Element) -> tuple[int, int, int, int]:
    """Return the first row, first column, last row and last column of a `ref` attribute, such as "A1:C9"."""
    corners = element.get("ref").split(":")
    return *xl_cell_to_rowcol(corners[0]), *xl_cell_to_rowcol(corners[-1])


def _extend_range(element: etree._Element, start: int, n_columns: int) -> bool:
    """Add `n_columns` to the element's range if it ends just before the column `start`. Return whether it does."""
    first_row, first_column, last_row, last_column = _parse_range(element)
    is_adjacent = last_column + 1 == start
    if is_adjacent:
        element.set("ref", xl_range(first_row, first_column, last_row, last_column + n_columns))
    return is_adjacent


def _find_related_member(archive: zipfile.ZipFile, member: str, element: etree._Element) -> str:
    """Return the archive member to which `element`, which is part of `member`, refers by its relationship id."""
    relation_id = next(value for attribute, value in element.items() if attribute.endswith("}id"))
    directory, name = posixpath.split(member)
    relations = etree.fromstring(archive.read(f"{directory}/_rels/{name}.rels"))
    targets = {relation.get("Id"): relation.get("Target") for relation in relations}
    return posixpath.normpath(posixpath.join(directory, targets[relation_id])).lstrip("/")


class _SheetXml:
    """The XML of the sheet `name` in the workbook at `path`, with its Excel tables. Indices start at 0."""

    def __init__(self, path: Path, name: str) -> None:
        self._path = path
        with zipfile.ZipFile(path) as archive:
            self._workbook = etree.fromstring(archive.read(_WORKBOOK_MEMBER))
            sheet = next(sheet for sheet in self._workbook.iterfind("{*}sheets/{*}sheet") if sheet.get("name") == name)
            sheet_member = _find_related_member(archive, _WORKBOOK_MEMBER, sheet)
            self._root = etree.fromstring(archive.read(sheet_member))
            table_parts = self._root.iterfind("{*}tableParts/{*}tablePart")
            table_members = [_find_related_member(archive, sheet_member, part) for part in table_parts]
            self._tables = {member: etree.fromstring(archive.read(member)) for member in table_members}
        self._edited_members = {sheet_member: self._root, **self._tables}
        self._sheet_index = sheet.getparent().index(sheet)
        self._namespace = self._root.tag.removesuffix("worksheet")

    def _add_child(self, parent: etree._Element, tag: str, **attributes: str) -> etree._Element:
        return etree.SubElement(parent, self._namespace + tag, attributes)

    def _iter_rows(self) -> Iterator[tuple[int, etree._Element]]:
        """Yield each `row` element with its index. A row without a number follows the previous one."""
        number = 0
        for row in self._root.iterfind("{*}sheetData/{*}row"):
            number = int(row.get("r", number + 1))
            yield number - 1, row

    def is_uncalculated_formula(self, row_index: int, column_index: int) -> bool:
        """Return whether a cell is a formula in a workbook that requests a full calculation on load."""
        cells = (cell for index, row in self._iter_rows() if index == row_index for cell in row.iterfind("{*}c[{*}f]"))
        needs_calculation = self._workbook.find("{*}calcPr[@fullCalcOnLoad]") is not None
        return needs_calculation and column_index in map(_get_column_index, cells)

    def list_totals_rows(self) -> list[int]:
        """Return the indices of the rows that an Excel table declares as its totals."""
        return [_parse_range(table)[2] for table in self._tables.values() if int(table.get("totalsRowCount", 0))]

    def _find_first_free_column(self, row_indices: Collection[int]) -> int:
        """Return the first column after all values and formulas, and after merged cells that end in `row_indices`."""
        last_cells = (next((cell for cell in reversed(row) if len(cell)), None) for _, row in self._iter_rows())
        used_columns = [_get_column_index(cell) for cell in last_cells if cell is not None]
        merged_ranges = map(_parse_range, self._root.iterfind("{*}mergeCells/{*}mergeCell"))
        used_columns += [last_column for _, _, last_row, last_column in merged_ranges if last_row in row_indices]
        return max(used_columns, default=-1) + 1

    def _show_columns(self, start: int, stop: int) -> None:
        """Unhide the columns in `range(start, stop)`, by splitting each hidden `col` range that overlaps them."""
        for element in self._root.findall("{*}cols/{*}col"):
            first, last = int(element.get("min")), int(element.get("max"))  # Inclusive, and counted from 1.
            if element.get("hidden") in ("1", "true") and first <= stop and last > start:
                for low, high in ((first, start), (stop + 1, last)):
                    if low <= high:
                        remainder = element.makeelement(element.tag, element.attrib, min=str(low), max=str(high))
                        element.addprevious(remainder)
                element.getparent().remove(element)
        for columns in self._root.findall("{*}cols"):
            if not len(columns):  # Excel rejects an empty `cols` element.
                self._root.remove(columns)

    def _extend_tables_and_filters(self, start: int, names: Sequence[str]) -> None:
        """Add the new columns to each adjacent table and filter, so that sorting in Excel moves them too."""
        for table in self._tables.values():
            if _extend_range(table, start, len(names)):
                columns = table.find("{*}tableColumns")
                for column_id, name in enumerate(names, 1 + max(int(column.get("id")) for column in columns)):
                    self._add_child(columns, "tableColumn", id=str(column_id), name=name)
                columns.set("count", str(len(columns)))
        for root in (self._root, *self._tables.values()):
            for element in root.iter("{*}autoFilter", "{*}sortState"):
                _extend_range(element, start, len(names))
        # The workbook repeats the range of a sheet's filter as a defined name.
        query = f".//{{*}}definedName[@name='_xlnm._FilterDatabase'][@localSheetId='{self._sheet_index}']"
        defined_name = self._workbook.find(query)
        sheet_filter = self._root.find("{*}autoFilter")
        if defined_name is not None and sheet_filter is not None:
            defined_name.text = f"{defined_name.text.rpartition('!')[0]}!{xl_range_abs(*_parse_range(sheet_filter))}"
            self._edited_members[_WORKBOOK_MEMBER] = self._workbook

    def _write_cells(self, row: etree._Element, row_index: int, start: int, values: _CellValues) -> None:
        """Write `values` from the column `start`, where `row` has at most empty cells with a style."""
        row.attrib.pop("spans", None)
        trailing_cells: list[etree._Element] = []  # Cells must be in column order, so these are appended again.
        while len(row) and (column_index := _get_column_index(row[-1])) >= start:
            if column_index >= start + len(values):
                row[-1].set("r", xl_rowcol_to_cell(row_index, column_index))
                trailing_cells.insert(0, row[-1])
            del row[-1]
        for column_index, value in enumerate(values, start):
            cell = self._add_child(row, "c", r=xl_rowcol_to_cell(row_index, column_index))
            if isinstance(value, str):
                cell.set("t", "inlineStr")
                self._add_child(self._add_child(cell, "is"), "t").text = value
            elif value is not None:
                self._add_child(cell, "v").text = repr(value)
        row.extend(trailing_cells)

    def append_columns(self, names: Sequence[str], values_by_row: Mapping[int, _CellValues]) -> None:
        """Add columns to the right of the sheet's last value. Rows without a `row` element are skipped."""
        start = self._find_first_free_column(values_by_row)
        stop = start + len(names)
        limits.check_limit(stop, MAX_SHEET_COLUMNS, "columns in a worksheet", "Write CSV or Parquet.")
        for row_index, row in self._iter_rows():
            if row_index in values_by_row:
                self._write_cells(row, row_index, start, values_by_row[row_index])
        for dimension in self._root.iterfind("{*}dimension"):
            _, _, last_row, last_column = _parse_range(dimension)
            dimension.set("ref", xl_range(0, 0, max(last_row, *values_by_row), max(last_column, stop - 1)))
        self._show_columns(start, stop)
        self._extend_tables_and_filters(start, names)

    def save(self, path: Path) -> None:
        """Write the workbook to `path`. Members that were not edited are copied byte for byte."""
        with zipfile.ZipFile(self._path) as source, zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as output:
            for member in source.namelist():
                with output.open(member, "w") as stream, source.open(member) as original:
                    if member in self._edited_members:
                        self._edited_members[member].getroottree().write(stream, encoding="UTF-8", standalone=True)
                    else:
                        shutil.copyfileobj(original, stream)
