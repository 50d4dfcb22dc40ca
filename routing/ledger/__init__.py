"""The ledger: counting calls by site, and the files that hold the counts. Needs no torch."""
