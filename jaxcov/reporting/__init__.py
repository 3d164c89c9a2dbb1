"""Terminal output, pictures, plots and the HTML page."""
