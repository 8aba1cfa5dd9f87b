"""What the fuzzers share. They are run by hand, as `python tests/fuzz/fuzz_tables.py --seconds 600`."""

import argparse
import random
import sys
import time
import traceback
from collections import Counter
from contextlib import chdir
from pathlib import Path
from tempfile import TemporaryDirectory

from tunesemble.core.errors import InputError


def mutate(rng, data, tokens):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 3, 8])):
        start = rng.randint(0, len(data))
        end = start + rng.choice([0, 0, 1, 2, 10, 40])
        elsewhere = rng.randint(0, len(data))
        data[start:end] = rng.choice(
            [b"", rng.randbytes(1), data[elsewhere : elsewhere + 30], *rng.choices(tokens, k=3)]
        )
    return bytes(data)


def fuzz(run_case):
    """Calls `run_case(rng)` in a scratch folder with seed after seed. Only InputError may escape it."""
    parser = argparse.ArgumentParser()
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--seed", type=int, default=0, help="The first seed. With --seconds 0, the only one.")
    options = parser.parse_args()
    deadline, seed, refused, findings = time.monotonic() + options.seconds, options.seed, 0, Counter()
    with TemporaryDirectory() as scratch, chdir(scratch):
        while seed == options.seed or time.monotonic() < deadline:
            try:
                run_case(random.Random(seed))
            except InputError:
                refused += 1
            except KeyboardInterrupt:
                break
            except BaseException as error:  # A panic in a Rust library is not an Exception.
                frame = traceback.extract_tb(error.__traceback__)[-1]
                kind = f"{type(error).__name__} at {Path(frame.filename).name}:{frame.lineno}"
                findings[kind] += 1
                if findings[kind] == 1:
                    print(f"seed {seed}: {kind}: {error!r:.600}", flush=True)
            seed += 1
    print(f"{seed - options.seed:,} cases, {refused:,} refused; findings: {dict(findings)}")
    sys.exit(bool(findings))
