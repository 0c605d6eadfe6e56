"""The scheduler, and the executors behind one small protocol."""
