"""The text that the examples train on."""

import codecs
from pathlib import Path
from pydoc_data.topics import topics


def add_argument(parser):
    parser.add_argument("file", nargs="?", type=Path, help="text to train on (default: Python's language reference)")


def read(parser, path):
    if path is None:
        return "\n".join(topics.values())
    try:
        with path.open("rb") as file:
            is_utf16 = file.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
        return path.read_text("utf-16" if is_utf16 else "utf-8-sig")
    except OSError as error:
        parser.error(f"cannot read {str(path)!r}: {error.strerror}")
    except UnicodeError as error:
        parser.error(f"{str(path)!r} is not UTF-8 or UTF-16 text: {error}")


def rows(parser, text, tokenizer, length, batch):
    """The text's tokens, in rows of one length."""
    import torch

    tokens = tokenizer(text, verbose=False)["input_ids"]
    if len(tokens) < length * batch:
        parser.error(f"the text has {len(tokens)} tokens, and one batch needs {length * batch}")
    return torch.tensor(tokens[: len(tokens) // length * length]).view(-1, length)
