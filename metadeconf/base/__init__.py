"""The types, interfaces and small utilities that the rest of the package builds on.

This folder imports nothing from the others.
"""
