"""What `on_error` does with an invalid row."""

from collections.abc import Callable
from typing import Literal

from feedline.storage.blocks import raise_error
from feedline.storage.errors import InputError

ErrorMode = Literal["raise", "skip"]

_MAX_LISTED_ERRORS = 20
# If most rows conflict, the first row had the wrong type. This many more conflicts than valid rows end a write early.
_MAX_EXCESS_CONFLICTS = 10_000


class SkippedRows:
    """`report_error` takes the error of a row that cannot be read, and `report_conflict` of one that does not fit."""

    def __init__(self, mode: ErrorMode) -> None:
        self.count = self.valid_count = self._conflict_count = 0
        # The first few.
        self.messages: list[str] = []
        self.report_error: Callable[[Exception], None] = raise_error if mode == "raise" else self._record_error

    def _record_error(self, error: Exception) -> None:
        self.count += 1
        if len(self.messages) < _MAX_LISTED_ERRORS:
            self.messages.append(str(error))

    def report_conflict(self, error: Exception) -> None:
        self.report_error(error)
        self._conflict_count += 1
        if self._conflict_count > self.valid_count + _MAX_EXCESS_CONFLICTS:
            self.check_majority_valid()

    def add_counts(self, other: "SkippedRows") -> None:
        self.count += other.count
        self.valid_count += other.valid_count
        self._conflict_count += other._conflict_count
        self.messages = (self.messages + other.messages)[:_MAX_LISTED_ERRORS]

    def check_majority_valid(self) -> None:
        if self._conflict_count > self.valid_count or (self.count and not self.valid_count):
            raise InputError(
                f'on_error="skip" would omit most rows ({self.count:,} invalid, {self.valid_count:,} valid), '
                f"starting with {self.messages[0]}"
            )

    def format_summary(self) -> str:
        rows = "row" if self.count == 1 else "rows"
        return "\n  ".join([f"skipped {self.count:,} invalid {rows}:", *self.messages])
