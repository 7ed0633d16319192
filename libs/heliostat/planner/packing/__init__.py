"""Bin packing over arrays: *items* with counts, *bins* that exist, and *offers* that sell more.

Amounts are whole numbers held in doubles, and small enough for every sum and quotient to be exact.
"""
