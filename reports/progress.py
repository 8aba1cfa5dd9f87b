"""Live progress: redrawn in a terminal or a notebook, and elsewhere a line for each change."""

import math
import time
from types import TracebackType

from rich.live import Live

from tunesemble.core.store.folder import StudyFolder
from tunesemble.core.store.records import Trial
from tunesemble.reports.notebook import Display, in_kernel
from tunesemble.reports.status import count_trials, leaders
from tunesemble.reports.terminal import console, duration, number, plain, say

LONGEST_SILENCE = 60


class StatusLine:
    def __init__(self) -> None:
        self.live = Live(
            console=console(stderr=True), auto_refresh=False, transient=True, redirect_stdout=False
        )
        self.last: tuple[object, float] = (None, 0.0)
        self.display = Display() if in_kernel() else None

    def __enter__(self) -> "StatusLine":
        if self.live.console.is_terminal and not self.display:
            self.live.start()
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        self.live.stop()

    def show(self, text: str, news: object = None) -> None:
        """In a log, the line is written when `news` changes, and now and then regardless."""
        if self.display:
            self.display.show(plain(text).plain)
        elif self.live.console.is_terminal:
            self.live.update(plain(text), refresh=True)
        elif news != self.last[0] or time.time() > self.last[1] + LONGEST_SILENCE:
            say(text.replace("\n", " | "), stderr=True)
            self.last = news, time.time()


class SearchProgress:
    def __init__(self, folder: StudyFolder, line: StatusLine, planned: int | None, budget_end: float) -> None:
        self.folder, self.line, self.planned, self.budget_end = folder, line, planned, budget_end
        self.started, self.done_at_start = time.time(), self._done(folder.trials())

    @staticmethod
    def _done(trials: list[Trial]) -> float:
        return sum(1.0 if trial.outcome else trial.progress for trial in trials if trial.is_searched)

    def _time_left(self, trials: list[Trial]) -> float:
        done, now = self._done(trials), time.time()
        left = self.budget_end - now
        if self.planned and done > self.done_at_start:
            left = min(left, (self.planned - done) * (now - self.started) / (done - self.done_at_start))
        return max(left, 0.0)

    def update(self) -> str:
        """Shows the progress, and returns it as one line."""
        trials = self.folder.trials()
        counts, best, left = count_trials(trials), leaders(self.folder, trials), self._time_left(trials)
        running = ", ".join(
            f"{trial.number} at {trial.progress:.0%}" for trial in trials if not trial.outcome
        )
        lines = [
            f"{sum(counts.values())}{f'/{self.planned}' if self.planned else ''} trials ended "
            f"({counts['pruned']} pruned, {counts['failed']} failed)"
            + (f", about {duration(left)} left" if math.isfinite(left) else ""),
            *([f"under way: {running}"] if running else []),
            *(f"{task} {number(entry['score'])} (trial {entry['trial']})" for task, entry in best.items()),
        ]
        self.line.show("\n".join(lines), (counts, best))
        return " | ".join(lines)
