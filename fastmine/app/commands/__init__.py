"""The commands and their options. Each loads its libraries only when it runs."""
