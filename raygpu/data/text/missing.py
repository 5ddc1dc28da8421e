"""The spellings of a missing value. Which of them count depends on what else a column holds."""

# No one names a category like this, so these are missing in text columns too.
ALWAYS = (
    *("", "N/A", "n/a", "#N/A", "#NA", "<NA>", "NULL", "null", r"\N", "NaN", "nan", "NaT"),
    *("#DIV/0!", "#VALUE!", "#REF!", "#NAME?", "#NUM!", "#NULL!"),
)

# These can be categories, so they are missing only among numbers, dates or true and false.
AMONG_TYPED = (
    *ALWAYS,
    *("NA", "na", "Na", "N/a", "N.A.", "n.a.", "None", "none", "NONE", "Null", "nil"),
    *("NAN", "Nan", "-nan", "-NaN", "?", "-", "--", "\u2013", "\u2014", "."),
)

# Beside codes like these, NA is Namibia or North America. Beside other text it is R's missing.
NA_PEERS = "[A-Z]{2}|EMEA|APAC|LATAM"
