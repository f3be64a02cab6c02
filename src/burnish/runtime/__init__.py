"""Running a library: its C runtime, and the Python loader and session, which import numpy only."""
