"""`report`: writes the HTML page of a run or a sweep."""
