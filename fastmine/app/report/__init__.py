"""What a finished run writes about itself."""
