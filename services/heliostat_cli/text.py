"""Users' text on a terminal."""


def plain(text: str) -> str:
    """Spell out control characters, so that a name cannot move the cursor or forge a line."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
