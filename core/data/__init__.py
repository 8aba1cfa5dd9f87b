"""From users' files to split examples and token ids."""
