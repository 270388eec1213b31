"""Shows results to the user: tables and progress in the terminal, HTML pages, and comparisons of runs."""
