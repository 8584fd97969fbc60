"""Reads rows from files, folders, object stores, the Hub or memory. It knows nothing of models or tokens.

config      The `data` section of the config.
read        The entry point, `read_table`. A new file format gets a line in its `READERS`.
table       `Table`, which every reader returns, the nested values in its cells, and the limits on a row's size.
splits      Splits and slices, such as `train[:10%]`.
json_files  JSON and JSON Lines.
delimited   CSV and TSV.
workbook    Excel workbooks.
arrow       Parquet files, Hugging Face datasets and data frames.
encodings   Finds a text file's encoding.
grid        Finds the header of a CSV file or a sheet, and names the cells under it.
messages    Reads chat messages in their many stored forms.
held_out    Keeps the held-out rows apart from the training rows.
"""
