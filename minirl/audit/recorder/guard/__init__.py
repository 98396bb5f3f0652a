"""The part of guarding the user's files that has to be done inside the script's Python."""
