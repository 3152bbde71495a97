"""Opens fits of earlier formats. Nothing here is used by a new fit.

`format_1.py` rewrites format 1 as format 2, and `format_2.py` builds a `FittedModel` from that.
`blends.py`, `members.py` and `reading.py` hold the classes with which such a model predicts and
parses. Their numeric constants are those of the releases that wrote these formats, and must stay as
they are for a stored fit to keep its predictions.
"""
