"""The tracebacks of a trial's errors, kept in its folder."""

from itertools import count

from tunesemble.core.store.folder import StudyFolder, trial_file


def keep_traceback(folder: StudyFolder, number: int, traceback: str) -> str:
    """Returns a sentence that says where it is. Only for the trial's sole writer."""
    names = (trial_file(number, f"error-{place}.txt") for place in count(1))
    name = next(name for name in names if not folder.storage.exists(name))
    folder.storage.write(name, traceback.encode(errors="backslashreplace"))
    return f"The traceback is in the study folder, at {name}"
