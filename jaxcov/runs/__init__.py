"""Running a method, and the folder that a run leaves."""
