"""The file formats of tokens and documents. Nothing here imports torch."""

from runyard.data.formats.documents import read_documents
from runyard.data.formats.files import DOCUMENT_FORMATS, TOKEN_FORMATS, format_of
from runyard.data.formats.reading import TokenFile, open_tokens
from runyard.data.formats.writing import output_format, write_tokens

__all__ = [
    "DOCUMENT_FORMATS",
    "TOKEN_FORMATS",
    "TokenFile",
    "format_of",
    "open_tokens",
    "output_format",
    "read_documents",
    "write_tokens",
]
