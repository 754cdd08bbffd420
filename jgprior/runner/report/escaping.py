"""Keeping users' text as text in terminals, spreadsheets, Markdown and LaTeX."""

import re
import unicodedata
from typing import Any

_LATEX = {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",
    "]": "{]}",
    "*": "{*}",
    "±": r"$\pm$",
    "λ": r"$\lambda$",
    **{character: "\\" + character for character in "&%$#_{}"},
}


def printable(text: str) -> str:
    """Control characters, written out."""
    is_control = lambda character: unicodedata.category(character) in ("Cc", "Cs") or "\u202a" <= character <= "\u202e"
    return "".join(ascii(character)[1:-1] if is_control(character) else character for character in text)


def for_spreadsheet(cell: Any) -> Any:
    """An apostrophe before text that a spreadsheet would run as a formula."""
    if not isinstance(cell, str):
        return cell
    cell = printable(cell)
    is_harmless = re.fullmatch(r"[+-](\d*\.?\d*([eE][+-]?\d+)?)", cell)
    return f"'{cell}" if cell.lstrip()[:1] in tuple("=+-@") and not is_harmless else cell


def for_markdown(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&$~!#])", r"\\\1", printable(text))


def for_latex(text: str) -> str:
    return "".join(_LATEX.get(character, character) for character in printable(text))
