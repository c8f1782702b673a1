"""The released import path of `FolderData`."""

from runner.data.section import FolderData

__all__ = ["FolderData"]
