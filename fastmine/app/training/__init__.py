"""The trainer: from labelled images to a verified embedding."""
