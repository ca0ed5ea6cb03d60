class Failure(Exception):
    """A contender could not be built or run.

    The message is saved with the results, so it names no path or host. `detail` goes to the terminal only.
    """

    def __init__(self, message: str, detail: str = "") -> None:
        super().__init__(message)
        self.detail = detail
