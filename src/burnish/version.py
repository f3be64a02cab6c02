__version__ = "0.1.0"

# Raise it when a schedule comes to give code of another speed: older timings are then only starting points.
CODE_REVISION = 6
