"""The encoding of a table or a job file, detected by chardet in constant memory."""

import codecs
from typing import BinaryIO

_CHUNK_BYTES = 2**18
_SAMPLE_BYTES = 2**16
# Legacy text is valid UTF-8 only by rare chance, so a file with more such lines than this is damaged UTF-8.
_MAX_UTF8_LINE_SHARE = 0.2
# Opens chardet's sample. Given "5 µg" alone it answers Thai; a few words in any other script outweigh this line.
_ENGLISH_LINE = b"The patient has had a mild fever and a dry cough since Monday\n"


def detect_encoding(stream: BinaryIO) -> str:
    """Return the name of the codec to read `stream` with. The caller must still decode strictly.

    Valid UTF-8 is never second-guessed. UTF-8 is also the answer when nothing fits, so that decoding fails
    and the user is told, where a guess would garble the text.
    """
    stream.seek(0)
    head = stream.read(_SAMPLE_BYTES)
    if b"\0" in head or head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encoding = _best_guess(head)
        if encoding.startswith(("utf-16", "utf-32")):
            return encoding
    if head.startswith(codecs.BOM_UTF8) or _is_utf8(stream):
        return "utf-8"
    sample = _legacy_sample(stream)
    return _best_guess(_ENGLISH_LINE + sample) if sample else "utf-8"


def encoding_label(encoding: str) -> str:
    """The name that people know a codec by: `cp1252` is Windows-1252."""
    if encoding.startswith("cp125"):
        return f"Windows-{encoding.removeprefix('cp')}"
    return encoding.upper().removesuffix("-LE").removesuffix("-BE")


def _best_guess(sample: bytes) -> str:
    import chardet  # takes 0.1 s, which UTF-8 files are spared

    era = chardet.EncodingEra.MODERN_WEB
    return chardet.detect(sample, encoding_era=era, prefer_superset=True, compat_names=False)["encoding"] or "utf-8"


def _is_utf8(stream: BinaryIO) -> bool:
    decoder = codecs.getincrementaldecoder("utf-8")()
    stream.seek(0)
    try:
        while chunk := stream.read(_CHUNK_BYTES):
            decoder.decode(chunk)
        decoder.decode(b"", final=True)
    except UnicodeDecodeError:
        return False
    return True


def _legacy_sample(stream: BinaryIO) -> bytes:
    """Collect the first lines that are not UTF-8, wherever they are. Empty if the file is damaged UTF-8.

    chardet scores only the start of what it is given, and a table's first accent may be on its last line.
    """
    sample = bytearray()
    num_utf8_lines = 0
    num_legacy_lines = 0
    stream.seek(0)
    while chunk := stream.read(_CHUNK_BYTES) + stream.readline(_CHUNK_BYTES):
        for line in chunk.splitlines():
            if line.isascii():
                continue
            if line.decode(errors="ignore").encode() == line:
                num_utf8_lines += 1
                continue
            num_legacy_lines += 1
            if len(sample) < _SAMPLE_BYTES:
                sample += line + b"\n"
    if num_utf8_lines > _MAX_UTF8_LINE_SHARE * (num_utf8_lines + num_legacy_lines):
        return b""
    return bytes(sample)
