"""Whether a holdout score can be trusted. The answer follows from `RULES` and from nothing else."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple, get_args

from tunesemble.core.metrics import METRICS
from tunesemble.core.scores import Estimate, Record, Score
from tunesemble.reports.terminal import counted, listed, number

# From best to worst. A rule that answers "yes" only adds a remark.
Answer = Literal["yes", "partly", "not yet", "no"]
OPENERS: dict[Answer, str] = {
    "yes": "Yes: the holdout is large enough, agrees with dev within luck, and was opened once.",
    "partly": "Only in part.",
    "not yet": "Not yet.",
    "no": "No.",
}
TOO_FEW_ROWS, FEW_ROWS = 50, 100
# Of a 95% interval. An accuracy of a half is this wide on about 40 and 170 rows.
TOO_WIDE, WIDE = 0.3, 0.15
# Shares of the holdout's rows, or of the classes.
MANY_COPIES, SOME_COPIES = 0.5, 0.1
MANY_LEFT_OUT, SOME_LEFT_OUT = 0.2, 0.02
SOME_CLASSES = SOME_UNKNOWN = 0.1
# A calibration error worth a remark, and how many times that of luck alone it must be.
MISCALIBRATED, BEYOND_LUCK = 0.05, 2


@dataclass(frozen=True)
class Facts:
    """What is known of one task."""

    metric: str
    dev: Estimate
    holdout: Score | None  # None while it is sealed, or if there is none
    holdout_rows: int
    classes: int = 0
    near_copies: int = 0  # holdout rows that nearly repeat a text of train
    left_out: int = 0  # holdout rows that no score includes
    unknown_classes: int = 0  # holdout rows of a class that train lacks, which count as wrong

    @property
    def is_measured(self) -> bool:
        return self.holdout is not None and self.holdout.score is not None

    @property
    def width(self) -> float:
        """Of the holdout's interval. A loss has no fixed scale, so there it is the share of the upper end."""
        if self.holdout is None or self.holdout.score is None:
            return 0.0
        if math.isinf(most := METRICS[self.metric].bounds[1]):
            # Halved, since a loss that is known to within a third is as useful as an accuracy within .15.
            size = max(abs(self.holdout.low or 0), abs(self.holdout.high or 0))
            return self.holdout.width / size / 2 if size else self.holdout.width
        return self.holdout.width / max(most, 1)  # A user's metric may be a percentage.

    @property
    def shortfall(self) -> float:
        """How far the holdout falls short of dev, in 95% margins of their difference."""
        if self.holdout is None or self.holdout.score is None or self.dev.score is None:
            return 0.0
        margin = math.hypot(self.dev.width, self.holdout.width) / 2
        return METRICS[self.metric].sign * (self.dev.score - self.holdout.score) / (margin or math.inf)

    @property
    def absent_classes(self) -> int:
        return (
            self.holdout.classes.support[: self.classes].count(0)
            if self.holdout and self.holdout.classes
            else 0
        )

    @property
    def miscalibration(self) -> float:
        """The holdout's calibration error, if it is beyond luck."""
        found = self.holdout.reliability if self.holdout else None
        return found.error if found and found.error > BEYOND_LUCK * found.error_by_luck else 0.0

    def share(self, rows: int) -> float:
        return rows / max(self.holdout_rows + self.left_out, 1)


class Rule(NamedTuple):
    """`levels` gives the answer and when it applies, worst first."""

    name: str
    levels: dict[Answer, Callable[[Facts], bool]]
    text: Callable[[Facts], str]


RULES = (
    Rule(
        "no_holdout",
        {"no": lambda f: not f.holdout_rows},
        lambda f: "there is no holdout, so expect less on new data than dev says",
    ),
    Rule(
        "sealed",
        {"not yet": lambda f: f.holdout_rows > 0 and f.holdout is None},
        lambda f: "this model has not been scored on the holdout, and dev overestimates",
    ),
    Rule(
        "not_measured",
        {"no": lambda f: f.holdout is not None and not f.is_measured},
        lambda f: f"the holdout score is not measured: {f.holdout and f.holdout.not_measured}",
    ),
    Rule(
        "few_rows",
        {
            "no": lambda f: f.is_measured and f.holdout_rows < max(TOO_FEW_ROWS, f.classes),
            "partly": lambda f: f.is_measured and f.holdout_rows < max(FEW_ROWS, 2 * f.classes),
        },
        lambda f: (
            f"the holdout has only {counted(f.holdout_rows, 'row')}"
            + (f" for {f.classes:,} classes" if f.classes > 2 else "")
        ),
    ),
    Rule(
        "wide_interval",
        {"no": lambda f: f.width > TOO_WIDE, "partly": lambda f: f.width > WIDE},
        lambda f: (
            f"the score may be anywhere from {number(f.holdout.low if f.holdout else None)} "
            f"to {number(f.holdout.high if f.holdout else None)}"
        ),
    ),
    Rule(
        "absent_classes",
        {
            "partly": lambda f: f.is_measured and f.absent_classes >= max(SOME_CLASSES * f.classes, 1),
            "yes": lambda f: f.is_measured and f.absent_classes > 0,
        },
        lambda f: f"the holdout has no row of {f.absent_classes:,} of the {f.classes:,} classes",
    ),
    Rule(
        "near_copies",
        {
            "no": lambda f: f.share(f.near_copies) > MANY_COPIES,
            "partly": lambda f: f.share(f.near_copies) > SOME_COPIES,
            "yes": lambda f: f.near_copies > 0,
        },
        lambda f: (
            f"the holdout has {counted(f.near_copies, 'near copy', 'near copies')} of training texts "
            f"among {counted(f.holdout_rows, 'row')}, and those may raise the score"
        ),
    ),
    Rule(
        "left_out",
        {
            "no": lambda f: f.share(f.left_out) > MANY_LEFT_OUT,
            "partly": lambda f: f.share(f.left_out) > SOME_LEFT_OUT,
            "yes": lambda f: f.left_out > 0,
        },
        lambda f: f"the score leaves out {counted(f.left_out, 'dropped row')} of the holdout",
    ),
    Rule(
        "unknown_classes",
        {
            "partly": lambda f: f.share(f.unknown_classes) > SOME_UNKNOWN,
            "yes": lambda f: f.unknown_classes > 0,
        },
        lambda f: (
            f"the holdout has {counted(f.unknown_classes, 'row')} of a class that train lacks, all wrong"
        ),
    ),
    Rule(
        "worse_than_dev",
        {"partly": lambda f: f.shortfall > 1},
        lambda f: "the holdout is worse than dev by more than luck explains",
    ),
    Rule(
        "better_than_dev",
        {"partly": lambda f: f.shortfall < -1},
        lambda f: "the holdout is better than dev by more than luck explains",
    ),
    Rule(
        "miscalibrated",
        {"yes": lambda f: f.miscalibration > MISCALIBRATED},
        lambda f: f"confidence and accuracy differ by {number(f.miscalibration)} on average",
    ),
    Rule(
        "dev_not_measured",
        {"partly": lambda f: f.dev.score is None},
        lambda f: f"dev cannot measure {f.metric}, so the model was chosen on little evidence",
    ),
)


class Doubt(Record):
    task: str | None  # None if it concerns them all
    rule: str
    answer: Answer
    text: str


class Trust(Record):
    answer: Answer
    doubts: list[Doubt]  # worst first

    @property
    def sentences(self) -> list[str]:
        """The answer, then one for each rule: of its worst task, with the names of the others."""
        sentences = [OPENERS[self.answer]]
        for rule in dict.fromkeys(doubt.rule for doubt in self.doubts):
            first, *others = (doubt for doubt in self.doubts if doubt.rule == rule)
            same = [doubt.task for doubt in (first, *others) if doubt.task and doubt.text == first.text]
            alike = [doubt.task for doubt in others if doubt.task and doubt.text != first.text]
            text = f"On {listed(same)}, {first.text}" if same else first.text.capitalize()
            sentences.append(f"{text}; likewise on {listed(alike)}." if alike else f"{text}.")
        return sentences


def judge(tasks: Mapping[str, Facts], openings: int) -> Trust:
    """The answer is the worst that any rule gives for any task."""
    doubts = [
        Doubt(task=task, rule=rule.name, answer=answer, text=rule.text(facts))
        for rule in RULES
        for task, facts in tasks.items()
        if (answer := next((answer for answer, applies in rule.levels.items() if applies(facts)), None))
    ]
    if openings > 1:
        text = f"the holdout has been opened {openings} times, and the best of several scores overestimates"
        doubts.append(Doubt(task=None, rule="openings", answer="partly", text=text))
    doubts.sort(key=lambda doubt: -get_args(Answer).index(doubt.answer))
    return Trust(answer=doubts[0].answer if doubts else "yes", doubts=doubts)
