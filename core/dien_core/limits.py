"""Limits on ids, feature values and timestamps. Files and HTTP requests share them."""

MAX_ID_LENGTH = 256
MAX_VALUE_LENGTH = 1024

# Control characters separate the parts of a stored event, so no id, name or value contains one.
CONTROL_CHARACTERS = r"\x00-\x1f"

# Separates the values of a multi-valued field, as in "Comedy|Drama".
VALUE_SEPARATOR = "|"

# A number below this is Unix seconds (until the year 5138), and from it on milliseconds (after 1973).
FIRST_MILLISECOND = 10**11
# Times are whole milliseconds in [0, END_OF_TIME): thirteen digits, until the year 2286.
END_OF_TIME = 10**13

MAX_HISTORY = 10_000
MAX_POSITION = 10_000

# The id of an anonymous user, who has no history, profile or per-user impression counts.
GUEST = ""
MAX_CUDA_HIDDEN_SIZE = 256  # hidden units in a fused kernel: each takes a thread of one block

DAY_MS = 86_400_000
WEEK_MS = 7 * DAY_MS

# A future event would remain the latest in its history. One day allows for clock skew and time zones.
MAX_FUTURE_MS = DAY_MS
