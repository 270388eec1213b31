"""The ask/tell search, its journal, and the loop that feeds it trials."""
