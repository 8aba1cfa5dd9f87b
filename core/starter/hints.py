"""What a task's texts and labels suggest about its encoder, recipe and metric."""

import re

import numpy as np

from tunesemble.core.data.dataset import TaskData
from tunesemble.core.data.examples import TEXT_COLUMNS
from tunesemble.core.starter.columns import count_words

TOKENS_PER_WORD = 1.3
UNEVEN = 10  # the commonest class over the rarest
ENGLISH = re.compile(r"\b(?:the|and|of|to|that|it|with|this|for|you|not|are|have|what|how|my)\b")
# The commonest words of other languages in Latin letters, without those that are English too.
FOREIGN = re.compile(
    r"\b(?:der|das|und|ist|nicht|ich|ein|eine|mit|le|les|est|une|pas|je|et|el|los|las|que|una|por|para|"
    r"muy|che|non|di|het|een|niet|och|att|ikke|og|nie|jest|yang|dan|tidak|bir|ve|de|la|en|um|uma)\b"
)


def _sample(data: TaskData) -> list[str]:
    return [" ".join(texts) for texts in data.sample.filter(TEXT_COLUMNS).itertuples(index=False)]


def is_foreign(data: TaskData) -> bool:
    """Whether the text is clearly not English. Terse English, such as product titles, gives no sign."""
    text = " ".join(text[:500] for text in _sample(data)).casefold()
    words = re.findall(r"[^\W\d_]+", text)
    signs = len(FOREIGN.findall(text)) + sum(not word.isascii() for word in words)
    return signs > max(len(ENGLISH.findall(text)), 0.05 * len(words))


def long_tokens(data: TaskData) -> float:
    """Roughly the length that one text in ten exceeds."""
    return TOKENS_PER_WORD * float(np.quantile([count_words(text) for text in _sample(data)], 0.9))


def mean_tokens(data: TaskData) -> float:
    """Roughly, with the special ones."""
    return 2 + TOKENS_PER_WORD * float(np.mean([count_words(text) for text in _sample(data)]))


def is_uneven(data: TaskData) -> bool:
    counts = data.train["label"].value_counts()
    return data.task.kind == "classification" and counts.max() >= UNEVEN * counts.min()
