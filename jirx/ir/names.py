"""Shows names that came from a file."""


def printable(text: str) -> str:
    r"""Spells out the characters that a terminal or a viewer would obey rather than show.

    >>> print(printable("卷积\x1b[2J"))
    卷积\x1b[2J
    """
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)
