"""Write suspects.jsonl at the end of a run."""

from prefray.driver.session import Session


def write_suspects(session: Session) -> None:
    """Called while the trainer is still up."""
