"""Tables from CSV, Excel and Parquet files and from frames: their header, columns and numbers."""
