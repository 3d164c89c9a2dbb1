import csv


def means(path):
    """By the row's labels, the measure, and whose figure it is."""
    with path.open(encoding="utf-8") as file:
        header, *rows = csv.reader(file)
    end = header.index("measure") + 1
    return {(*row[:end], row[header.index("whose")]): float(row[header.index("mean")]) for row in rows}
