"""`run --native`: record the calls that a program makes from C++. Needs no torch."""
