"""The file formats of tokens and documents. Nothing here imports torch."""

from runyard.data.formats.files import DOCUMENT_FORMATS, TOKEN_FORMATS, format_of
from runyard.data.formats.reading import TokenFile, open_tokens
from runyard.data.formats.tables import Row, read_documents, read_rows
from runyard.data.formats.writing import output_format, write_tokens

__all__ = [
    "DOCUMENT_FORMATS",
    "TOKEN_FORMATS",
    "Row",
    "TokenFile",
    "format_of",
    "open_tokens",
    "output_format",
    "read_documents",
    "read_rows",
    "write_tokens",
]
