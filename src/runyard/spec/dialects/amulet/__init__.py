"""The job files of Philly Tools (`pt`) and of Amulet (`amlt`), its later name."""

from runyard.spec.dialects.amulet.reader import read

__all__ = ["read"]
