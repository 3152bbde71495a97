"""Opens fits of earlier formats. Nothing here is used by a new fit."""
