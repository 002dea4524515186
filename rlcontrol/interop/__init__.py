"""Files, and the formats of other libraries."""
