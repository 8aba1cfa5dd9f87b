"""Finds texts that a model could answer from memory of one another.

*Copies* have the same words, and are one example. *Near copies* differ by one word, by a few at one end, or
in long texts by about one in twenty. They are found by shared hashes: no two texts are compared.
"""

import html
import unicodedata
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

FEWEST_SHARED_WORDS = 5  # "I love this film" is no copy of "I hate this film"
MOST_WORDS_EDITED = 48  # longer texts are compared by MinHash alone
FEWEST_SHARED_WORDS_BY_CUT = {2: 8, 3: 8, 4: 11}  # by the words cut from one end, such as a signature
FEWEST_WORDS_SKETCHED = 24
# MinHash of word pairs by one permutation. Texts match if they agree in all the bins of any one band: nearly
# always when nine tenths of their pairs are shared, and about once in 100 times when half are.
BINS = 32
BANDS = [[(start + step * (2 * start + 1)) % BINS for step in range(12)] for start in range(16)]
CHUNK_ROWS = 50_000

# These patterns are for Arrow's RE2, which unlike `re` knows Unicode's classes.
_DECORATION = (
    r"\[(?:link|url|source|here)\]\([!-~]+\)"
    r"|(?:(?:https?|s?ftp)://|\bwww\.|\b(?:[a-z0-9-]+\.)+(?:com|org|net|edu|gov|info|[a-z]{2})/)[!-~]+"
    r"|</?(?:a|b|i|u|p|br|em|strong|div|span)(?: [^<>]*)?/?>"
    r"|\B@\w+"
    r"|^\W*(?:rt\b|(?:re|fwd?):)"
    r"|[\x{300}-\x{36f}\x{fe00}-\x{fe0f}\x{20e3}\x{ad}\x{200b}-\x{200d}'\x{2019}]"  # accents, joiners, quotes
)
_NOT_A_WORD = r"[^\pL\pN\pM]{2,}|[^\pL\pN\pM ]"
_UNSPACED_SCRIPT = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]{1,2}"


def plain_words(texts: pd.Series) -> pd.Series:
    """Without case, accents, punctuation, emoji, links, mentions or markup, unless that leaves nothing."""
    folded = pd.Series(list(map(_fold, texts.tolist())), texts.index, dtype="str")
    words = pa.array(folded)
    for pattern, replacement in ((_DECORATION, ""), (r"\B-(\d)", r"minus\1"), (_NOT_A_WORD, " ")):
        words = pc.replace_substring_regex(words, pattern, replacement)
    plain = pd.Series(pd.array(pc.utf8_trim(words, " "), dtype="str"), texts.index)
    bare = plain == ""
    plain[bare] = [" ".join(text.split()) for text in folded[bare]]
    return plain


def _fold(text: str) -> str:
    if "&" in text:
        text = html.unescape(html.unescape(text))  # scraped text is often escaped twice
    return unicodedata.normalize("NFKD", text).casefold()


def without_spaces(words: pd.Series) -> list[str]:
    """The same for e-mail and email, but not for 1.5 and 15."""
    marked = pc.replace_substring_regex(pa.array(words), r"(\d) (\d)", r"\1.\2")
    return pc.replace_substring(marked, " ", "").to_pylist()


@dataclass(frozen=True)
class NearCopies:
    """Sets of examples that are near copies of one another, as parallel arrays of set numbers and members."""

    sets: np.ndarray
    members: np.ndarray  # positions in `examples`
    examples: pd.Index

    @classmethod
    def among(cls, frames: Sequence[pd.DataFrame]) -> "NearCopies":
        """The frames have `example` and `words`."""
        hashes, owners, examples = signatures(frames)
        ordered = np.sort(hashes)
        shared = pd.Index(pd.unique(ordered[1:][ordered[1:] == ordered[:-1]]))
        sets = shared.get_indexer(hashes)
        return cls(sets[sets >= 0], owners[sets >= 0], examples)

    def clusters(self, limit: int) -> pd.Series:
        """By example, a number shared with its near copies and with theirs, `limit` examples at most."""
        from scipy.sparse import coo_array
        from scipy.sparse.csgraph import connected_components

        count, sets, members = len(self.examples), self.sets, self.members
        one_member = np.zeros(len(sets), np.int32)
        one_member[sets] = members
        sizes = np.bincount(sets)[sets]
        kept = sizes <= limit
        # A cluster that is too large is tried again without its largest sets, which are common phrasings.
        while True:
            links = np.ones(kept.sum(), bool), (members[kept], one_member[sets[kept]])
            _, numbers = connected_components(coo_array(links, (count, count)), directed=False)
            too_large = kept & (np.bincount(numbers) > limit)[numbers[members]]
            if not too_large.any():
                return pd.Series(numbers, self.examples)
            kept &= ~too_large | (sizes <= sizes[too_large].max() // 2)

    def of(self, examples: pd.Series) -> pd.Index:
        """The examples that are in a set with one of these."""
        touched = np.zeros(len(self.sets), bool)
        touched[self.sets[self.examples.isin(examples)[self.members]]] = True
        return self.examples[np.unique(self.members[touched[self.sets]])]


def signatures(frames: Collection[pd.DataFrame]) -> tuple[np.ndarray, np.ndarray, pd.Index]:
    """Hashes that near copies share, the position of each one's example, and the distinct examples."""
    rows = pd.concat([frame[["example", "words"]] for frame in frames], ignore_index=True)
    # Copies may be spaced differently, and the order of rows must not decide which stands for them.
    repeated = rows["example"].duplicated(keep=False)
    rows = pd.concat([rows[~repeated], rows[repeated].sort_values("words").drop_duplicates("example")])
    found = [
        (hashes, (owners + start).astype(np.int32))
        for start in range(0, len(rows), CHUNK_ROWS)
        for hashes, owners in _signatures(rows["words"].iloc[start : start + CHUNK_ROWS])
    ]
    hashes, owners = map(np.concatenate, zip(*found, strict=True))
    return hashes, owners, pd.Index(rows["example"])


def _signatures(texts: pd.Series) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Hashes, and the position of the text that each belongs to."""
    yield pd.util.hash_array(texts.to_numpy(object), categorize=False), np.arange(len(texts))
    spaced = pc.replace_substring_regex(pa.array(texts), _UNSPACED_SCRIPT, r" \0 ")
    split = pc.ascii_split_whitespace(pc.ascii_trim_whitespace(spaced))
    codes, vocabulary = pd.factorize(pd.array(pc.list_flatten(split), dtype="str"))
    words = pd.util.hash_array(vocabulary.to_numpy(object), categorize=False)[codes]  # [all words]
    lengths = pc.list_value_length(split).to_numpy()
    owners = np.repeat(np.arange(len(texts)), lengths)

    # Texts that are one word apart have the same sum of word hashes once that word is left out.
    sums = np.zeros(len(texts), np.uint64)
    np.add.at(sums, owners, words)
    whole = np.flatnonzero(lengths >= FEWEST_SHARED_WORDS)
    yield sums[whole], whole
    edited = ((lengths > FEWEST_SHARED_WORDS) & (lengths <= MOST_WORDS_EDITED))[owners]
    yield sums[owners[edited]] - words[edited], owners[edited]
    running = np.concatenate([np.zeros(1, np.uint64), words.cumsum()])
    for cut, shared in FEWEST_SHARED_WORDS_BY_CUT.items():
        texts_cut = np.flatnonzero(lengths >= shared + cut)
        end = lengths.cumsum()[texts_cut]
        start = end - lengths[texts_cut]
        yield running[end - cut] - running[start], texts_cut
        yield running[end] - running[start + cut], texts_cut

    is_long = lengths >= FEWEST_WORDS_SKETCHED
    firsts = np.flatnonzero(is_long[owners[:-1]] & (owners[:-1] == owners[1:]))
    pairs = pd.util.hash_array(words[firsts] * np.uint64(3) + words[firsts + 1])
    least = np.full(len(texts) * BINS, np.iinfo(np.uint64).max, np.uint64)
    np.minimum.at(least, owners[firsts] * BINS + (pairs % np.uint64(BINS)).astype(np.intp), pairs)
    sketches = least.reshape(-1, BINS)[is_long]
    for band in BANDS:
        bins = sketches[:, band]
        # Texts with few pairs in a band could agree in it by sharing one common phrase.
        telling = (bins != np.iinfo(np.uint64).max).sum(1) >= len(band) // 2
        yield bins[telling].sum(1), np.flatnonzero(is_long)[telling]
