"""Each command's result in the terminal: a module with `show(result)`, which takes what `--json` prints."""
