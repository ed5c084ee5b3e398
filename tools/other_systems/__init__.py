"""Release checks that build fastmine for other systems on x86-64 Linux, and run it there."""
