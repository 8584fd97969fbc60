"""The same rows, saved in each format and in each way that people and their programs save them."""

import csv
import io
import json

import openpyxl
import pyarrow.parquet

ROWS = [
    {"question": 'Café: 3, "plus"; 4?', "answer": "007", "completion": "Well,\nit is 007"},
    {"question": "2020-01-01", "answer": "1.10", "completion": "1.1"},
    {"question": "€5 less €3?", "answer": "2", "completion": "3"},
]
HEADER, CELLS = list(ROWS[0]), [list(row.values()) for row in ROWS]
UNTIDY = [" Question ", "ANSWER", "Completion\xa0"]
GRIDS = {
    "clean": [HEADER, *CELLS],
    "title": [["Sums, set 2; easy"], [], HEADER, *CELLS],
    "padded-title": [["Question", "", ""], ["Saved:", "today", ""], ["", "", ""], HEADER, *CELLS],
    "blank-rows": [[], HEADER, CELLS[0], [], ["", " ", ""], *CELLS[1:], []],
    "headers": [UNTIDY, *CELLS],
    "margins": [["", *cells, ""] for cells in [HEADER, *CELLS]],
    "everything": [["Sums"], [], UNTIDY, [], *CELLS],
}
ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "cp1252"]


def as_text(grid, delimiter):
    csv.writer(text := io.StringIO(), delimiter=delimiter, lineterminator="\n").writerows(grid)
    return text.getvalue()


def write_workbook(path, **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, grid in sheets.items():
        sheet = book.create_sheet(title)
        for cells in grid:
            sheet.append(cells)
    book.save(path)
    return path


def save_every_way(folder):
    texts = {"sep.csv": "sep=|\n" + as_text(GRIDS["title"], "|")}
    for name, grid in GRIDS.items():
        texts |= {f"{name}.csv": as_text(grid, ","), f"{name}-semicolons.CSV": as_text(grid, ";")}
        texts[f"{name}.tsv"] = as_text(grid, "\t")
        write_workbook(folder / f"{name}.XLSX", Notes=[["Read me"]], Sums=grid)
    for name, rows in {"clean": ROWS, "headers": [dict(zip(UNTIDY, cells, strict=True)) for cells in CELLS]}.items():
        texts[f"{name}.JSONL"] = "\n\n".join(json.dumps(row, ensure_ascii=False) for row in rows)
        texts[f"{name}.json"] = json.dumps(rows, indent=1, ensure_ascii=False)
        texts[f"{name}-wrapped.json"] = json.dumps({"data": rows}, ensure_ascii=False)
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), folder / f"{name}.Parquet")
    for name, text in texts.items():
        for encoding in ENCODINGS:
            for system, end in {"unix": "\n", "windows": "\r\n", "mac": "\r"}.items():
                (folder / f"{system}-{encoding}-{name}").write_bytes(text.replace("\n", end).encode(encoding))
    return sorted(folder.iterdir())
