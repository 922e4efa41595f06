"""How a scripted demo shows its story."""


class Narrator:
    """Shows the story. This base shows nothing."""

    def act(self, title: str) -> None:
        """Begin the next act. It may wait for the audience."""

    def say(self, paragraph: str) -> None:
        """Show prose."""

    def show(self, line: str) -> None:
        """Show a detail or a command, as it is."""
