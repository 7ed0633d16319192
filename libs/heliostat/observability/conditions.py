"""Problems that last: each is logged when it begins and when it ends, not each time it is met."""

import structlog

from heliostat.observability import out_of_memory

log = structlog.get_logger()


class Conditions:
    def __init__(self) -> None:
        self._open: dict[str, str] = {}

    def about(self, subject: str) -> str | None:
        return self._open.get(subject)

    def messages(self) -> list[str]:
        return list(self._open.values())

    def report(self, subject: str, message: str | None) -> bool:
        """Note the state of `subject`, where None means well. Returns whether that is news."""
        out_of_memory.check()
        if self._open.get(subject) == message:
            return False
        if message is None:
            del self._open[subject]
            log.info("trouble_ended", subject=subject)
        else:
            self._open[subject] = message
            log.warning("trouble", subject=subject, detail=message)
        return True
