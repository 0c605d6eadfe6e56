"""Arrays in, arrays out, without the GIL. Each kernel gives Pillow's bytes."""
