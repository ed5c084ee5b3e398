"""The `fastmine` command: data, training, evaluation, inference and reports."""
